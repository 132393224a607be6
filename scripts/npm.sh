# Sourced by the other scripts, after environment.sh: installs the npm packages of the lock file, if Node is there.
if command -v npm >/dev/null && ! cmp -s "$root/package-lock.json" "$root/node_modules/installed.json"; then
  npm ci --prefix "$root" --silent --no-audit --no-fund --ignore-scripts
  cp "$root/package-lock.json" "$root/node_modules/installed.json"
fi
export NODE_PATH=$root/node_modules
