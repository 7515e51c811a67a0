// Adds up the first layer's results from the parts that `first.wgsl` has stored, takes them through the second layer for
// BLOCK outputs of one image, and gives each output to every element of its plane.

#include pooled/team
$ACTIVATIONS

// GROUPS sets of HIDDEN_QUADS threads each add up PARTS of the parts.
var<workgroup> partial: array<f32, 4 * $HIDDEN_QUADS * $GROUPS>;
var<workgroup> hidden: array<f32, 4 * $HIDDEN_QUADS>;

fn by_spread(x: u32) -> vec2u { return $BY_SPREAD; }
fn by_pieces(x: u32) -> vec2u { return $BY_PIECES; }
fn by_blocks(x: u32) -> vec2u { return $BY_BLOCKS; }

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let piece = by_pieces(workgroup_index(id, groups));
    let image = by_blocks(piece.x).x;
    let first = by_blocks(piece.x).y * $BLOCK;
    if image >= args.images { return; }

    let output = min(first + thread / LANES, args.outputs - 1u);
    #for e in EACH
    let unit$e = thread % LANES + $e * LANES;
    let at$e = args.a$WEIGHT_OFFSET + output * args.weight_row + min(unit$e, args.hidden - 1u) * args.weight_column;
    let weight$e = fetch_$WEIGHT(at$e);
    #end

    if thread < $HIDDEN_QUADS * $GROUPS {
        let start = image * args.parts * args.pitch + min(thread % $HIDDEN_QUADS * 4u, args.pitch - 4u);
        var sum = vec4f();
        #for p in PARTS
        let part$p = thread / $HIDDEN_QUADS + $p * $GROUPS;
        let loaded$p = load4_$SCRATCH(start + min(part$p, args.parts - 1u) * args.pitch);
        #end
        #for p in PARTS
        sum += select(vec4f(), loaded$p, part$p < args.parts);
        #end
        #for e in 4
        partial[4u * thread + $e] = sum[$e];
        #end
    }
    workgroupBarrier();
    if thread < args.hidden {
        var total = 0.0;
        #for g in GROUPS
        total += partial[$g * 4 * $HIDDEN_QUADS + thread];
        #end
        hidden[thread] = activation_1(total, thread);
    }
    workgroupBarrier();

    var share = 0.0;
    #for e in EACH
    share += select(0.0, pick_$WEIGHT(weight$e, at$e) * hidden[min(unit$e, args.hidden - 1u)], unit$e < args.hidden);
    #end
    add_up(thread, share);
    if thread % LANES == 0u { shares[thread] = activation_2(shares[thread], output); }
    workgroupBarrier();

    let start = (image * args.outputs + first) * args.spread;
    let end = min((piece.y + 1u) * args.piece, min(${BLOCK}u, args.outputs - first) * args.spread);
    for (var at = piece.y * args.piece + thread * $WIDTH; at < end; at += 4u * $THREADS * $WIDTH + args.zero) {
        #for n in 4
        let own$n = at + $n * $THREADS * $WIDTH;
        #end
        finish_all(array(
            #for n in 4
            select(NOWHERE, start + own$n, own$n < end),
            #end
        ), array(
            #for n in 4
            $ITEM(shares[min(by_spread(own$n).x, $BLOCK - 1u) * LANES]),
            #end
        ));
    }
}
