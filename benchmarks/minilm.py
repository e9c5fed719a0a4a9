"""all-MiniLM-L6-v2 on the CPU, to stand behind the mock provider's embeddings endpoint."""

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

_MODEL = "Xenova/all-MiniLM-L6-v2"


class MiniLM:
    def __init__(self) -> None:
        self._tokenizer = Tokenizer.from_file(hf_hub_download(_MODEL, "tokenizer.json"))
        self._tokenizer.enable_truncation(256)
        self._tokenizer.no_padding()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(hf_hub_download(_MODEL, "onnx/model.onnx"), options)

    def __call__(self, texts: list[str]) -> list[list[float]]:
        return [self._embed(text) for text in texts]

    def _embed(self, text: str) -> list[float]:
        ids = np.array([self._tokenizer.encode(text).ids])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        vector: list[float] = self._session.run(None, inputs)[0][0].mean(axis=0).tolist()
        return vector
