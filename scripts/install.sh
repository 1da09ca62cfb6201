# shellcheck shell=bash
# Installs the packages that scripts/packages lists. Source it from the repository root.
# Packages that are not from Debian go into .tools, which git ignores.

tools=$PWD/.tools
PATH=$tools/python/bin:$tools/bin:$PATH:/usr/sbin

log_step() { printf '==> %s\n' "$*" >&2; }
fail() { log_step "$*"; exit 1; }
has_program() { command -v "$1" >/dev/null; }
read_package_list() { grep -hEv '^(#|$)' "$@"; }

ensure_rust() {
  has_program cargo || fail "Rust is missing. Install it with rustup, then run this again."
}

ensure_node() {
  node -e 'process.exit(parseInt(process.versions.node) >= 26 ? 0 : 1)' 2>/dev/null ||
    fail "The Node example needs Node.js 26 or later. Install it, then run this again."
}

ensure_rust_components() {
  local component
  for component in "$@"; do
    if ! cargo "${component#rust}" --version >/dev/null 2>&1; then
      log_step "Installing with rustup: $component"
      rustup component add "$component"
    fi
  done
}

# Reads lines of "PACKAGE [PROGRAM]".
ensure_debian() {
  local package program missing=() as_root=()
  while read -r package program; do
    has_program "$program" || [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ! has_program apt-get; then
    log_step "This system has no apt. Install the equivalents of these packages if they are missing: ${missing[*]}"
    return
  fi
  if ((EUID != 0)); then
    has_program sudo || fail "As root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  log_step "Installing with ${as_root[*]:+sudo }apt-get: ${missing[*]}"
  ${as_root[@]+"${as_root[@]}"} apt-get update -qq
  ${as_root[@]+"${as_root[@]}"} env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "${missing[@]}"
}

# Reads lines of "PROGRAM CONDA_PACKAGE [npm|go PACKAGE]".
ensure_programs() {
  local program conda_package client package missing=()
  mkdir -p "$tools/bin"
  while read -r program conda_package client package; do
    if has_program "$program"; then
      continue
    elif has_program micromamba; then
      log_step "Installing from conda-forge into .tools: $conda_package"
      micromamba create -qy -p "$tools/conda/$program" --override-channels -c conda-forge "$conda_package"
      ln -sf "../conda/$program/bin/$program" "$tools/bin/"
    elif [[ $client == npm ]]; then
      log_step "Installing with npm into .tools: $package"
      npm install --silent --global --prefix "$tools" "$package"
    elif [[ $client == go ]]; then
      ensure_debian <<<$'golang-go go\nca-certificates'
      log_step "Installing with go into .tools: $package"
      GOBIN=$tools/bin go install "$package" || missing+=("$program")
    else
      missing+=("$program")
    fi </dev/null
  done
  ((${#missing[@]} == 0)) ||
    fail "Put these on the PATH, or install micromamba, which fetches them from conda-forge: ${missing[*]}"
}

ensure_python() {
  local installed=$tools/python/requirements.txt
  cmp -s "$1" "$installed" && return
  log_step "Installing with pip into .tools: $(read_package_list "$1" | xargs)"
  python3 -m venv "$tools/python"
  "$tools/python/bin/pip" install --quiet --disable-pip-version-check --requirement "$1"
  cp "$1" "$installed"
}
