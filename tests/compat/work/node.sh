cat >work.mjs <<'EOF'
import { execSync } from "node:child_process";
import { pbkdf2Sync } from "node:crypto";
import { once } from "node:events";
import fs from "node:fs";
import http from "node:http";
import os from "node:os";
import { Worker } from "node:worker_threads";

const server = http.createServer((_, response) => response.end("served")).listen(0);
await once(server, "listening");
console.log(await (await fetch(`http://localhost:${server.address().port}`)).text());

const source = "require('node:worker_threads').parentPort.postMessage(6 * 7)";
console.log(await once(new Worker(source, { eval: true }), "message"));

const changed = once(fs.watch("."), "change");
await fs.promises.copyFile("work.mjs", "copy");
console.log((await changed)[1], execSync("echo child").toString());

console.log(pbkdf2Sync("a", "b", 1000, 8, "sha256").toString("hex"));
console.log(new WebAssembly.Memory({ initial: 1 }).buffer.byteLength);
console.log(os.cpus().length, Boolean(os.userInfo().username), "lo" in os.networkInterfaces());
console.log(new Date(0).toLocaleString("de", { timeZone: "Europe/Berlin" }));
process.exit();
EOF
node work.mjs
