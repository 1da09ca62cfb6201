# shellcheck shell=bash
# Builds the wheel and the npm package, and installs them in INSTALL_DIRECTORY, which is outside the checkout
# and is deleted on exit. Source it from this directory.

INSTALL_DIRECTORY=$(mktemp -d -t lockusher-clients-XXXXXX)
export INSTALL_DIRECTORY
trap 'rm -rf "$INSTALL_DIRECTORY"' EXIT
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_QUIET=1
export npm_config_audit=false npm_config_fund=false npm_config_loglevel=error

if ! cmp -s requirements.txt .venv/requirements.txt; then
  python3 -m venv .venv
  .venv/bin/pip install --requirement requirements.txt
  cp requirements.txt .venv/
fi
PATH=$PWD/.venv/bin:$PATH
(cd python && hatchling build --target wheel --directory "$INSTALL_DIRECTORY")
pip install --no-compile --target "$INSTALL_DIRECTORY/python" "$INSTALL_DIRECTORY"/*.whl
export PYTHONPATH=$INSTALL_DIRECTORY/python

(cd node && npm install --no-package-lock --prefer-offline && npm pack --pack-destination "$INSTALL_DIRECTORY") >/dev/null
echo '{"type": "module"}' >"$INSTALL_DIRECTORY/package.json"
npm install --prefix "$INSTALL_DIRECTORY" --prefer-offline "$INSTALL_DIRECTORY"/*.tgz >/dev/null
cp node/test/*.ts "$INSTALL_DIRECTORY"
