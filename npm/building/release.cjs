// Lays out a package for the npm registry in a folder: `release.cjs main|engine FOLDER`.
// The main package has no engine. It depends on one package for each platform, of which npm
// installs the one that fits.
const fs = require('node:fs');
const path = require('node:path');
const source = require('../../package.json');

const ROOT = path.resolve(__dirname, '../..');
const PLATFORMS = ['darwin-arm64', 'darwin-x64', 'linux-arm64', 'linux-x64'];

const { scripts, devDependencies, ...manifest } = source;
const { name, version, license } = manifest;
const { platform, arch, env } = process;
const packages = {
  main: {
    files: ['LICENSE', 'README.md', 'npm'],
    manifest: {
      ...manifest,
      optionalDependencies: Object.fromEntries(PLATFORMS.map((p) => [`${name}-${p}`, version])),
    },
  },
  engine: {
    files: ['LICENSE', 'engine'],
    manifest: {
      name: `${name}-${platform}-${arch}`,
      version,
      description: `The engine of ${name} for ${platform} on ${arch}.`,
      license,
      os: [platform],
      cpu: [arch],
      preferUnplugged: true,
    },
  },
};

const [kind, folder] = process.argv.slice(2);
const chosen = packages[/** @type {'main' | 'engine'} */ (kind)];
for (const file of chosen.files) {
  fs.cpSync(path.join(ROOT, file), path.join(folder, file), { recursive: true });
}
const repository = env.GITHUB_REPOSITORY && `github:${env.GITHUB_REPOSITORY}`;
const text = JSON.stringify({ ...chosen.manifest, repository }, null, 2);
fs.writeFileSync(path.join(folder, 'package.json'), `${text}\n`);
