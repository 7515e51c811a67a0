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
    // A driver knows the subgroup's size, so these leave no branch.
    #for bit in 7
    if (1u << $bit) < lanes.subgroup_size {
        let both = ${NAME}_combine(value, subgroupShuffleXor(value, 1u << $bit));
        value = select(value, both, ((high - low) & (1u << $bit)) != 0u);
    }
    #end
    low = max(low, lanes.subgroup_size);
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
        #for n in 7
        let other$n = ${NAME}_exchange[(first + ($n + 1u) * low) % $THREADS];
        value = select(value, ${NAME}_combine(value, other$n), ($n + 1u) * low < left);
        #end
        workgroupBarrier();
    }
    return value;
}
