# Sourced by scripts/run and scripts/test: makes the virtual environment on first use.
# PYTHON chooses the interpreter (3.11 or 3.12), and VENV the folder.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${VENV:-$root/.venv}

find_python() {
  for candidate in ${PYTHON:-python3.12 python3.11 python3}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "error: Python 3.11 or 3.12 is needed. Install one, or set PYTHON to it." >&2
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
