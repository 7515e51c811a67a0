// What `emulation.rs` puts in place of fragments and subgroups. A thread has half a row of each result.

var<private> own_thread: u32;
var<workgroup> shuffled: array<f32, 256>;
var<workgroup> turned: array<mat2x4f, 256>;

fn own_lane() -> u32 {
    return own_thread % 32u;
}

// A right fragment is read only when it is multiplied.
struct Fragment {
    source: u32,
    by_rows: bool,
    start: u32,
    pitch: u32,
}

fn fragment_element(fragment: Fragment, row: u32, col: u32) -> f32 {
    let place = select(vec2(col, row), vec2(row, col), fragment.by_rows);
    let at = fragment.start + place.x * fragment.pitch + place.y / 4u;
    let source = fragment.source;
    var quad = vec4f();
$CASES
    return quad[place.y % 4u];
}

fn fragment_B(source: u32, by_rows: bool, start: u32, pitch: u32) -> Fragment {
    return Fragment(source, by_rows, start, pitch);
}

fn fragment_A(source: u32, by_rows: bool, start: u32, pitch: u32) -> array<f32, 16> {
    var row: array<f32, 16>;
    for (var k = 0u; k < 16u + args.zero; k++) {
        row[k] = fragment_element(Fragment(source, by_rows, start, pitch), own_lane() / 2u, k);
    }
    return row;
}

// Sums are loaded by rows only.
fn fragment_C(source: u32, by_rows: bool, start: u32, pitch: u32) -> mat2x4f {
    return mat2x4f(
        #for c in 8
        fragment_element(Fragment(source, by_rows, start, pitch), own_lane() / 2u, own_lane() % 2u * 8u + $c),
        #end
    );
}

// The half of a row or of a column that a thread stores, and where that goes.
fn own_line(sums: mat2x4f, by_rows: bool) -> mat2x4f {
    if by_rows { return sums; }
    turned[own_thread] = sums;
    workgroupBarrier();
    let col = own_lane() / 2u;
    let first = own_thread - own_lane() + own_lane() % 2u * 16u + col / 8u;
    let line = mat2x4f(
        #for r in 8
        turned[first + 2u * $r][col % 8u / 4u][col % 4u],
        #end
    );
    workgroupBarrier();
    return line;
}

fn own_start(start: u32, pitch: u32) -> u32 {
    return start + own_lane() / 2u * pitch + own_lane() % 2u * 2u;
}

fn multiply_add(left: array<f32, 16>, right: Fragment, before: mat2x4f) -> mat2x4f {
    var row = left;
    var sums = before;
    for (var k = 0u; k < 16u + args.zero; k++) {
        let col = own_lane() % 2u * 8u;
        sums += row[k] * mat2x4f(
            #for c in 8
            fragment_element(right, k, col + $c),
            #end
        );
    }
    return sums;
}

fn shuffle_xor(value: f32, mask: u32) -> f32 {
    shuffled[own_thread] = value;
    workgroupBarrier();
    let other = shuffled[own_thread ^ mask];
    workgroupBarrier();
    return other;
}

// Votes over the whole workgroup, so that all of its subgroups take the same branch.
fn any_thread(holds: bool) -> bool {
    if own_thread == 0u { shuffled[0] = 0.0; }
    workgroupBarrier();
    if holds { shuffled[0] = 1.0; }
    workgroupBarrier();
    return workgroupUniformLoad(&shuffled[0]) != 0.0;
}
