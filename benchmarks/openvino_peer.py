"""OpenVINO as a peer, in float32. Its exporter pins transformers, so it runs in a virtual environment of its own.

The benchmarks call `run_in`, which starts this file there. It loads and warms up before it starts the clock.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from sorted_batches import embed_sorted

FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def export(venv, name, folder):
    _refuse_telemetry(venv)
    task = ["--task", "text-generation-with-past", "--weight-format", "fp32"]
    command = [Path(venv, "bin/optimum-cli"), "export", "openvino", "--model", name, *task, folder]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"})


def run_in(venv, job, **arguments):
    """The seconds and the outputs of `generate` or `embed`."""
    _refuse_telemetry(venv)
    command, given = [Path(venv, "bin/python"), __file__, job], json.dumps(arguments)
    return json.loads(subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True, check=True).stdout)


def _refuse_telemetry(venv):
    if any(Path(venv).glob("lib/*/site-packages/openvino_telemetry")):
        sys.exit(f"OpenVINO would report its use. Run: {venv}/bin/pip uninstall openvino-telemetry")


def generate(folder, prompts, tokens, batch):
    import openvino
    import openvino_genai

    scheduler = openvino_genai.SchedulerConfig()
    scheduler.max_num_seqs, scheduler.max_num_batched_tokens, scheduler.cache_size = batch, 512, 2
    scheduler.enable_prefix_caching = True
    properties = FLOAT32 | {"KV_CACHE_PRECISION": "f32"}
    pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
    config = pipeline.get_config()
    config.max_new_tokens, config.do_sample = tokens, False

    def run(some):
        tensors = [openvino.Tensor(np.array([ids])) for ids in some]
        return [each.m_generation_ids[0] for each in pipeline.generate(tensors, [config] * len(some))]

    run([prompts[0][::-1]])
    return lambda: run(prompts)


def embed(onnx, name, texts, max_length):
    import openvino
    from transformers import AutoTokenizer

    model, tokenizer = openvino.Core().compile_model(onnx, "CPU", FLOAT32), AutoTokenizer.from_pretrained(name)

    def run(some):
        return embed_sorted(some, tokenizer, max_length, lambda batch: model(batch, share_outputs=True)[0])

    run(texts[:32])
    return lambda: run(texts)


if __name__ == "__main__":
    work = {"generate": generate, "embed": embed}[sys.argv[1]](**json.load(sys.stdin))
    start = time.perf_counter()
    outputs = work()
    json.dump([time.perf_counter() - start, outputs], sys.stdout, default=np.ndarray.tolist)
