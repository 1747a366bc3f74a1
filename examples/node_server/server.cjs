// An MCP server that runs JavaScript in a fresh sandbox, calling the daemon straight from its
// .proto files. Run `npm install` here, and `sandboxd tools` once so that the daemon is running.
const fs = require("node:fs");
const os = require("node:os");
const path = require("node:path");
const grpc = require("@grpc/grpc-js");
const protoLoader = require("@grpc/proto-loader");
const { McpServer } = require("@modelcontextprotocol/sdk/server/mcp.js");
const { StdioServerTransport } = require("@modelcontextprotocol/sdk/server/stdio.js");
const { z } = require("zod");

const MAX_OUTPUT_BYTES = 64 * 1024;

const {
  SANDBOXD_HOME,
  XDG_RUNTIME_DIR = `/run/user/${process.getuid()}`,
  XDG_STATE_HOME = `${os.homedir()}/.local/state`,
} = process.env;
const standard = fs.existsSync(`${XDG_RUNTIME_DIR}/sandboxd`)
  ? `${XDG_RUNTIME_DIR}/sandboxd`
  : `${XDG_STATE_HOME}/sandboxd/run`;
const directory = SANDBOXD_HOME ? `${SANDBOXD_HOME}/run` : standard;
const definition = protoLoader.loadSync("sandboxd/v1/sandboxd.proto", {
  includeDirs: [path.join(__dirname, "../../protos")],
  enums: String,
  longs: Number,
});
const { SandboxService } = grpc.loadPackageDefinition(definition).sandboxd.v1;
const daemon = new SandboxService(
  `unix:${directory}/sandboxd.sock`,
  grpc.credentials.createInsecure(),
);

async function run(argv, input, signal) {
  const call = daemon.Run();
  signal.addEventListener("abort", () => call.cancel()); // which kills the sandbox
  call.write({ command: { argv: argv.map((word) => Buffer.from(word)), timeoutSeconds: 20 } });
  call.write({ stdin: Buffer.from(input) });
  call.end();

  let output = Buffer.alloc(0);
  let report;
  for await (const response of call) {
    const chunk = response.stdout ?? response.stderr;
    if (chunk) output = Buffer.concat([output, chunk]).subarray(-MAX_OUTPUT_BYTES);
    report = response.report ?? report;
  }
  return { output: output.toString(), report };
}

const server = new McpServer({ name: "javascript", version: "1.0.0" });
server.registerTool(
  "run_javascript",
  {
    description: "Run a Node.js program in a fresh sandbox and return what it prints.",
    inputSchema: { code: z.string() },
  },
  async ({ code }, { signal }) => {
    const { output, report } = await run([process.execPath, "-"], code, signal);
    const refusals = (report.denials ?? []).map(({ target, hint }) => `refused ${target}; ${hint}`);
    return {
      content: [{ type: "text", text: [output, report.reason, ...refusals].filter(Boolean).join("\n") }],
      isError: report.outcome !== "OUTCOME_OK",
    };
  },
);
server.connect(new StdioServerTransport());
