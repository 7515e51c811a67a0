// Waits for the subgroups whose sums this one reads: those of every slice, if the work is SLICED.
fn exchange_barrier() {
#if SLICED
    workgroupBarrier();
#else
    #import subgroup_barrier
    subgroup_barrier();
#end
}
