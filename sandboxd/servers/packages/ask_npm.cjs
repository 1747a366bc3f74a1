// Preloaded into npm. Prints what npx would do in a directory, and exits before any command runs.
// `npm config list` cannot be used, since it leaves out an address that holds a password.
const fs = require("fs");
const path = require("path");
const fromNpm = require("module").createRequire(fs.realpathSync(process.argv[1]));
const Config = fromNpm("@npmcli/config");
const parseSpec = fromNpm("npm-package-arg");
const semver = fromNpm("semver");

const { directory, env, packages, command } = JSON.parse(fs.readFileSync(0, "utf8"));
// Only now that Node runs: earlier, either could make it or a version manager load project code.
process.chdir(directory);
Object.assign(process.env, env);

const isFile = (file) => fs.existsSync(file) && fs.statSync(file).isFile();
const parents = (dir) => (dir === "/" ? [dir] : [dir, ...parents(path.dirname(dir))]);

function manifest(dir) {
  const file = path.join(dir, "package.json");
  if (!isFile(file)) return null;
  const data = JSON.parse(fs.readFileSync(file, "utf8").replace(/^\uFEFF/, ""));
  const short = String(data.name).split("/").pop();
  const bin = typeof data.bin === "string" ? { [short]: data.bin } : { ...data.bin };
  return { version: data.version, short, bin };
}

// The installed package that satisfies a spec. npx looks a tag up in the registry.
function installed(spec, roots) {
  const anyVersion = spec.raw === spec.name;
  if (!anyVersion && !["range", "version"].includes(spec.type)) return null;
  const fits = (found) => found && (anyVersion || semver.satisfies(found.version, spec.rawSpec));
  return roots.map((root) => manifest(path.join(root, "node_modules", spec.name))).find(fits);
}

// The program that npx runs without downloading, in the order in which it looks for one.
function localProgram(config, specs) {
  const dirs = parents(process.cwd());
  const workspace = dirs.find((dir) => isFile(`${dir}/package.json`));
  const roots = [workspace, config.localPrefix].filter((dir) => dir?.startsWith(config.localPrefix));
  const inGlobalBin = (name) => `${config.globalPrefix}/bin/${name}`;
  const inBin = (name) =>
    dirs.map((dir) => path.resolve(dir, "node_modules/.bin", name)).find(isFile);
  const main = ({ bin, short }) =>
    (new Set(Object.values(bin)).size === 1 ? Object.keys(bin)[0] : short);
  const local = specs.map((spec) => installed(spec, roots));
  if (!command) {
    const [name] = packages;
    const own = roots.find((root) => Object.hasOwn(manifest(root)?.bin ?? {}, name));
    if (own) return path.resolve(own, manifest(own).bin[name]);
    const program = inBin(name) || [inGlobalBin(name)].find(isFile);
    if (program) return program;
    const global = !local[0] && installed(specs[0], [`${config.globalPrefix}/lib`]);
    if (global && isFile(inGlobalBin(main(global)))) return inGlobalBin(main(global));
  }
  if (!local.some(Boolean)) return null;
  const program = local.every(Boolean) && inBin(command || main(local[0]));
  if (!program) throw new Error("only a part of what it needs is installed there");
  return program;
}

const load = Config.prototype.load;
Config.prototype.load = async function () {
  let answer;
  try {
    await load.call(this);
    const settings = {};
    for (const key in this.list[0]) {
      if (!["default", "cli"].includes(this.find(key))) settings[key] = this.get(key);
    }
    const specs = packages.map((one) => parseSpec(one));
    const isPath = specs.some((spec) => ["file", "directory"].includes(spec.type));
    const program = specs.length && !isPath ? localProgram(this, specs) : null;
    const scopes = specs.map((spec) => (spec.subSpec ?? spec).scope ?? null);
    answer = { settings, program, isPath, scopes, registry: this.get("registry") };
  } catch (error) {
    const isSyntax = error instanceof SyntaxError;
    answer = { error: isSyntax ? "a package.json is not valid JSON" : error.message };
  }
  fs.writeFileSync(1, `\n${JSON.stringify(answer)}`);
  process.removeAllListeners("exit"); // npm would take this exit for a crash
  process.exit(0);
};
