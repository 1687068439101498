#!/bin/sh
# Installs the programs that this suite runs. Usage: install.sh PYTHON FOLDER
set -eu
python=$1
mkdir -p "$2"
cd "$2"
add() { npm install --prefix . --no-audit --no-fund --loglevel error "$@"; }

add node@24  # OpenClaw refuses to be installed by an older one
PATH=$PWD/node_modules/.bin:$PATH
add @anthropic-ai/claude-code@2.1.358 openclaw@2026.9.6 @modelcontextprotocol/server-everything@2026.8.31

"$python" -m venv model
model/bin/pip install --quiet --disable-pip-version-check --no-compile \
	torch==2.13.0 'transformers[serving]==5.27.1' requests pillow
model/bin/hf download --quiet --cache-dir weights HuggingFaceTB/SmolLM2-135M-Instruct \
	--include '*.json' --include '*.txt' --include model.safetensors --exclude 'onnx/*'
