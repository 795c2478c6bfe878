# Sourced by the other scripts, from the repository's root.

# ensure_venv FOLDER PIP_ARGUMENTS...: make the environment, unless these requirements already did.
ensure_venv() {
    local folder=$1 wanted
    shift
    wanted=$({ echo "$PWD $*"; cat pyproject.toml tests/requirements.txt tests/full/requirements.txt; } | cksum)
    if [ "$(cat "$folder/.installed" 2>/dev/null)" != "$wanted" ]; then
        echo "Setting up $folder" >&2
        "${PYTHON:-python3}" -m venv --clear "$folder"
        "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
        echo "$wanted" >"$folder/.installed"
    fi
}

ensure_dev_venv() {
    ensure_venv .venv-dev -r tests/full/requirements.txt -e '.[http,gcs,s3,hub,text]'
}
