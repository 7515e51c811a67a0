// Checks each .wgsl file in a folder with Tint, the compiler of Chromium. It needs no GPU.
//
//   node tint.mjs DAWN_INDEX_JS FOLDER

import { readFileSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';

const [dawn, folder] = process.argv.slice(2);
const { create } = await import(pathToFileURL(dawn));
const gpu = create(['backend=null', 'enable-dawn-features=allow_unsafe_apis']);
const adapter = await gpu.requestAdapter();
const device = await adapter.requestDevice({ requiredFeatures: ['shader-f16', 'subgroups'] });

const names = readdirSync(folder).filter((name) => name.endsWith('.wgsl'));
// WebGPU has no 64-bit integers, float atomics or matrix units, so a browser gets these kernels' portable twins.
const nativeOnly = /\bu64\(|atomic<f32>|wgpu_cooperative_matrix/;
let checked = 0;
let faults = 0;
for (const name of names) {
  const source = readFileSync(join(folder, name), 'utf8');
  if (nativeOnly.test(source)) continue;
  checked += 1;
  // Tint wants this directive, and naga refuses it.
  const code = /\bsubgroup/.test(source) ? `enable subgroups; ${source}` : source;
  device.pushErrorScope('validation');
  device.createShaderModule({ code });
  const error = await device.popErrorScope();
  if (error) {
    faults += 1;
    console.log(`error: ${join(folder, name)} is refused\n${error.message}`);
  }
}
console.log(`tint: ${checked} kernels, ${faults} faults, and ${names.length - checked} that no browser gets`);
process.exit(faults > 0 ? 1 : 0);
