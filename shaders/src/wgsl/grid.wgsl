// A workgroup's position among all of a kernel's. A grid has several rows where one would pass the
// device's limit, and a job may dispatch only some of the workgroups at a time.
fn workgroup_index(id: vec3u, groups: vec3u) -> u32 {
    return args.first_workgroup + id.y * groups.x + id.x;
}
