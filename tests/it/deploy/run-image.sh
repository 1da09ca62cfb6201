#!/bin/sh
# run-image.sh DIRECTORY BINARY [BUILDAH_RUN_OPTION...]: builds the Dockerfile's final stage from BINARY, and runs
# the image's default command until EOF on stdin. It needs root, and an empty DIRECTORY.
set -eu

# When PID 1 exits, the kernel kills the container and frees the tmpfs, which an unprivileged caller could not do.
[ $$ = 1 ] || exec unshare --pid --fork --kill-child --mount-proc "$0" "$@"
directory=$1 binary=$2
shift 2
mount -t tmpfs tmpfs "$directory"
cd "$(dirname "$0")/../../.."

run_buildah() {
  TMPDIR=$directory BUILDAH_ISOLATION=chroot \
    buildah --root "$directory/storage" --runroot "$directory/run" --storage-driver vfs "$@"
}

deploy/stage-root "$binary" "$directory/build/image"
# The build context named `build` replaces the stage of that name, so no base image is needed.
run_buildah build --pull-never --build-context "build=$directory/build" --file deploy/Dockerfile --tag lockusher . >&2
container=$(run_buildah from --pull-never lockusher)
# `buildah run` applies the image's USER, but not its ENTRYPOINT or CMD.
command=$(run_buildah inspect --type image \
  --format '{{range .OCIv1.Config.Entrypoint}}{{.}} {{end}}{{range .OCIv1.Config.Cmd}}{{.}} {{end}}' lockusher)
# shellcheck disable=SC2086 # $command is a list of arguments.
{ run_buildah run "$@" "$container" -- $command || echo "the container exited with status $?"; } &
read -r _ || true
