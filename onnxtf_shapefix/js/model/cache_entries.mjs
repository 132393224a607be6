// Writes the entries of new tokens into a cache, in place, in wasm's memory or on the GPU.
import { count } from "./arrays.mjs";
import { editInWasm } from "./litert_file.mjs";

const WORKGROUP = 64;
const MOST_WORKGROUPS = 1024;
// The WebGPU standard's flags, whose names exist only where it does.
const [COPY_DST, UNIFORM, STORAGE] = [0x8, 0x40, 0x80];
const SCATTER = `
struct Plan { total: u32, columns: u32, tokens: u32, sourceBlock: u32, block: u32, first: u32, token: u32, column: u32 }
@group(0) @binding(0) var<uniform> plan: Plan;
@group(0) @binding(1) var<storage, read> entries: array<u32>;
@group(0) @binding(2) var<storage, read_write> cache: array<u32>;

@compute @workgroup_size(${WORKGROUP})
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
  for (var at = id.x; at < plan.total; at += groups.x * ${WORKGROUP}) {
    let block = at / (plan.tokens * plan.columns);
    let inner = at % (plan.tokens * plan.columns);
    let place = plan.first + inner / plan.columns * plan.token + inner % plan.columns * plan.column;
    cache[block * plan.block + place] = entries[block * plan.sourceBlock + inner];
  }
}`;
const pipelines = new WeakMap();

/** Copies the first `tokens` entries along an axis of `source` into `cache`, from `position` on. */
export async function writeEntries(litert, cache, source, { axis, isTransposed, position, tokens }) {
  const shape = [...source.type.layout.dimensions];
  const [blocks, columns] = [count(shape.slice(0, axis)), count(shape.slice(axis + 1))];
  const block = count([...cache.type.layout.dimensions]) / blocks;
  // How far apart two tokens lie in the cache, and two columns of one token.
  const [token, column] = isTransposed ? [1, block / columns] : [columns, 1];
  const plan = {
    total: blocks * tokens * columns,
    columns,
    tokens,
    sourceBlock: shape[axis] * columns,
    block,
    first: position * token,
    token,
    column,
  };
  if (!plan.total) return;
  await (cache.accelerator === "webgpu"
    ? scatterOnGpu(cache, source, plan)
    : scatterInWasm(litert, cache, source, plan));
}

async function scatterInWasm(litert, cache, source, plan) {
  const { total, columns, tokens, sourceBlock, block, first, token, column } = plan;
  const entries = await source.data();
  editInWasm(litert, cache, (values) => {
    for (let row = 0; row * columns < total; row++) {
      const [outer, at] = [Math.floor(row / tokens), row % tokens];
      const [from, to] = [outer * sourceBlock + at * columns, outer * block + first + at * token];
      for (let inner = 0; inner < columns; inner++) values[to + inner * column] = entries[from + inner];
    }
  });
}

async function scatterOnGpu(cache, source, plan) {
  const device = cache.environment.webGpuDevice;
  if (!pipelines.has(device)) {
    const module = device.createShaderModule({ code: SCATTER });
    pipelines.set(device, device.createComputePipeline({ layout: "auto", compute: { module } }));
  }
  const pipeline = pipelines.get(device);
  /** @type {any[]} */
  const uploaded = [];
  const upload = (values, usage) => {
    uploaded.push(device.createBuffer({ size: values.byteLength, usage: usage | COPY_DST }));
    device.queue.writeBuffer(uploaded.at(-1), 0, values);
    return uploaded.at(-1);
  };
  const entries = source.accelerator === "webgpu" ? source.toGpuBuffer() : upload(await source.data(), STORAGE);
  const buffers = [upload(Uint32Array.from(Object.values(plan)), UNIFORM), entries, cache.toGpuBuffer()];
  const bindings = buffers.map((buffer, binding) => ({ binding, resource: { buffer } }));
  const commands = device.createCommandEncoder();
  const pass = commands.beginComputePass();
  pass.setPipeline(pipeline);
  pass.setBindGroup(0, device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries: bindings }));
  pass.dispatchWorkgroups(Math.min(Math.ceil(plan.total / WORKGROUP), MOST_WORKGROUPS));
  pass.end();
  device.queue.submit([commands.finish()]);
  for (const buffer of uploaded) buffer.destroy();
}
