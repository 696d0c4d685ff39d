"""Prints lm-eval's scores for a file of questions as JSON: python ask_lm_eval.py QUESTIONS MODEL...

lm-eval's own command would first index its thousands of tasks. This runs in the environment of tests/runtimes.yml.
"""

import json
import sys

from lm_eval import evaluate
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM

questions, *models = sys.argv[1:]
task = {
    "task": "pears",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": questions}, "cache_dir": questions + ".cache"},
    "test_split": "test",
    "output_type": "multiple_choice",
    "num_fewshot": 0,
    "doc_to_text": "question",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}


def scores_of(model):
    done = evaluate(HFLM(pretrained=model, device="cpu"), {"pears": ConfigurableTask(config=task)}, log_samples=True)
    likelihoods = [[value for value, _ in sample["filtered_resps"]] for sample in done["samples"]["pears"]]
    return done["results"]["pears"] | {"log_likelihoods": likelihoods}


print(json.dumps([scores_of(model) for model in models]))
