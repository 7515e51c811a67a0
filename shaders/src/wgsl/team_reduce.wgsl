// Combines a value over a team and gives every lane the result, in a fixed order.
// Every thread of the workgroup must call it.

var<workgroup> ${NAME}_exchange: array<$T, $THREADS>;

fn ${NAME}_combine(a: $T, b: $T) -> $T {
    return $COMBINE;
}

fn $NAME(own: $T, thread: Thread, lanes: Lanes) -> $T {
    var value = own;
    // The lanes of a team differ in the bits of their index from `low` up to `high`.
    var low = 1u << lanes.shift;
    let high = low << lanes.bits;
#if SUBGROUPS
    for (; low < min(high, lanes.subgroup_size); low <<= 1u) {
        value = ${NAME}_combine(value, subgroupShuffleXor(value, low));
    }
#end
    if low < high {
        let first = thread.index & ~(high - low);
        ${NAME}_exchange[thread.index] = value;
        workgroupBarrier();
        // Fold in halves until few enough are left for each lane to finish alone.
        var left = high;
        while left > 8u * low {
            left >>= 1u;
            if thread.index - first < left {
                value = ${NAME}_combine(value, ${NAME}_exchange[thread.index + left]);
                ${NAME}_exchange[thread.index] = value;
            }
            workgroupBarrier();
        }
        value = ${NAME}_exchange[first];
        for (var other = low; other < left; other += low) {
            value = ${NAME}_combine(value, ${NAME}_exchange[first + other]);
        }
        workgroupBarrier();
    }
    return value;
}
