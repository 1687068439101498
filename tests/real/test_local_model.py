"""SmolLM2 behind `transformers serve`. It is too small to call tools, so this asks only for text."""

import os

from real.conftest import PROGRAMS

from support import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_it_answers_within_its_cap_and_its_tokens_are_priced(home, serve):
    os.environ.update(
        HF_HUB_CACHE=str(PROGRAMS / "weights"), HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1"
    )
    where = ["--host", "127.0.0.1", "--port", port := free_port(), "--device", "cpu"]
    program = PROGRAMS / "model/bin/transformers"
    options = [*where, "--dtype", "float32", "--log-level", "info"]
    serve(program, "serve", MODEL, *options, ready="Uvicorn running")
    home.settings(f"""
        providers.small.base_url = "http://127.0.0.1:{port}/v1"
        prices."small/{MODEL}" = {{ input = 1, output = 1 }}
    """)
    question = "What is the capital of France? Answer in one sentence."
    job = f'[job]\nprompt = "{question}"\nmodel = "small/{MODEL}"\n'
    home.jobs(job + "max_tokens = 60")
    run = home.run()
    assert run.error is None and "Paris" in run.output
    assert run.tokens > 20 and run.cost_usd == run.tokens / 1e6
    home.jobs(job + "max_tokens = 3")
    assert "cut off at 3 tokens" in home.run().error
