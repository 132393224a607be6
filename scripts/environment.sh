# Sourced by the other scripts: makes the virtual environment on first use.
# PYTHON chooses the interpreter (3.11 to 3.13), and VENV the folder.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${VENV:-$root/.venv}

# The newest that works. pyenv's shims answer only for its selected version, so its folders are tried too.
find_python() {
  local candidates=()
  for version in 3.13 3.12 3.11; do
    candidates+=("python$version" "${PYENV_ROOT:-$HOME/.pyenv}"/versions/"$version".*/bin/python)
  done
  [ -z "${PYTHON:-}" ] && candidates+=(python3) || candidates=("$PYTHON")
  for candidate in "${candidates[@]}"; do
    if "$candidate" -c 'import ensurepip, sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "error: Python 3.11, 3.12 or 3.13 is needed, with its venv module. Install one, or set PYTHON to it." >&2
  return 2
}

if ! cmp -s "$root/setup.cfg" "$venv/installed.cfg"; then
  echo "Installing into $venv; this takes a few minutes, once." >&2
  if [ ! -x "$venv/bin/python" ]; then
    python=$(find_python)
    "$python" -m venv "$venv"
  fi
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable "$root[test]" >&2
  cp "$root/setup.cfg" "$venv/installed.cfg"
fi
