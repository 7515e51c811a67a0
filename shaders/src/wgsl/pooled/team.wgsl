// Each LANES neighbouring threads work on one channel, and a workgroup has BLOCK channels.

const LANES = ${THREADS}u / $BLOCK;

var<workgroup> shares: array<f32, $THREADS>;

// Leaves the sum of a channel's shares in the place of its first thread, which alone may read it at once.
fn add_up(thread: u32, share: f32) {
    shares[thread] = share;
    for (var apart = LANES / 2u; apart > 0u; apart /= 2u) {
        workgroupBarrier();
        if thread % LANES < apart { shares[thread] += shares[thread + apart]; }
    }
}
