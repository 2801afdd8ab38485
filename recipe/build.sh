#!/bin/bash
# The build script of both recipes.
set -euxo pipefail

"${PYTHON}" -m pip install . -vv --no-deps --no-build-isolation --no-compile

# Keep the build folder out of the package: pip's bytecode and these two files would record it.
"${PYTHON}" -m compileall -q --invalidation-mode checked-hash -s "${PREFIX}" "${SP_DIR}/nccl"
cd "${SP_DIR}"/nccl4py-*.dist-info
rm direct_url.json RECORD

if [[ "${HIP_PYTHON}" != required ]]; then
    sed -i '/^Requires-Dist: hip-python/d' METADATA
fi
