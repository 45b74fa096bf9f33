// Exports, imports and watches, with nothing but ZeroMQ and MessagePack.
// npm install, then: node client.js ipc://PATH [NAME of a tensor to copy]
import { randomUUID } from "node:crypto";
import { decode, encode } from "@msgpack/msgpack";
import { Request, Subscriber } from "zeromq";

const [endpoint, name] = process.argv.slice(2);
const session = randomUUID();
const socket = new Request({ receiveTimeout: 30_000, linger: 0 });
socket.connect(endpoint);

async function ask(request, ...piece) {
  await socket.send([encode({ ...request, session, pid: process.pid }), ...piece]);
  const [header, data] = await socket.receive();
  const { ok, result, error } = decode(header);
  if (!ok) throw new Error(`${error.code}: ${error.message}`);
  return { ...result, data };
}

const welcome = await ask({ op: "hello", v: 1, stays: true });
const piece_bytes = Math.min(welcome.max_frame_bytes, 4 << 20);

async function put(data, description) {
  let reply = await ask({ op: "export", ...description, size_bytes: data.length, owner: "node" });
  for (let offset = 0; !reply.ref; offset += piece_bytes) {
    const piece = data.subarray(offset, offset + piece_bytes);
    reply = await ask({ op: "write", transfer: reply.transfer, offset }, piece);
  }
  return reply.ref;
}

async function get(idOrName) {
  const { ref, transfer, data } = await ask({ op: "import", ref: idOrName, piece_bytes });
  const whole = Buffer.alloc(ref.bytes);
  for (let offset = data.copy(whole); offset < ref.bytes; ) {
    offset += (await ask({ op: "read", transfer, offset })).data.copy(whole, offset);
  }
  return { ref, data: whole };
}

const events = new Subscriber({ receiveTimeout: 30_000, linger: 0 });
events.connect(welcome.telemetry);
events.subscribe("bridge.", `sync.${session}`);
while (!String((await events.receive())[0]).startsWith("sync."));

const values = Buffer.from(Float32Array.of(1, 2, 3, 4, 5, 6).buffer);
const own = await put(values, { dtype: "float32", shape: [2, 3], name: "from node" });
console.log("read back", new Float32Array((await get(own.ref)).data.buffer).join(" "));

for (let seen = 0; seen < 2; ) {
  const [topic, body] = await events.receive();
  const { metadata, measurements } = decode(body);
  if (metadata?.ref !== own.ref) continue;
  console.log(String(topic), metadata.operation, measurements.bytes);
  seen += 1;
}

if (name) {
  const { ref, data } = await get(name);
  await put(data, { kind: ref.kind, dtype: ref.dtype, shape: ref.shape, name: `copy of ${name}` });
}
await ask({ op: "bye" });
events.close();
socket.close();
