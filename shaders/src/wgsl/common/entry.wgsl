// The declarations that every kernel starts with.

#if RECIPROCALS
#import quotient_by rest_by
#end

// A workgroup's position among all of a kernel's. A grid has several rows where one would pass the
// device's limit, and a job may dispatch only some of the workgroups at a time.
// DX12 gives an indirect grid's size as 0 unless wgpu validates such grids, so their rows have a fixed length.
fn workgroup_index(id: vec3u, groups: vec3u) -> u32 {
    return args.first_workgroup + id.y * select(groups.x, 32768u, groups.x == 0u) + id.x;
}
#if CHECKED

// The second word is set if any kernel has reached outside a binding.
@group(0) @binding($PAGES) var<storage, read_write> report: array<atomic<u32>>;

fn check_bounds(at: u32, length: u32) {
    if at >= length { atomicStore(&report[1], 1u); }
}
#end
