"""A batch's card and statement, as the libraries that read them see them."""

import json
from pathlib import Path

from google.protobuf import json_format
from huggingface_hub import ModelCard
from in_toto_attestation.predicates.provenance.v1.provenance_pb2 import Provenance
from in_toto_attestation.v1.resource_descriptor import ResourceDescriptor
from in_toto_attestation.v1.statement import Statement
from in_toto_attestation.v1.statement_pb2 import Statement as StatementMessage

import narrowcast

CARD = """---
license: other
license_name: "ours: 1.0"
language: [en, "no"]
datasets: [org/chats]
tags: [not-for-all-audiences, "yes", "1e3", "2024-01-01"]
base_model: org/pretrained
extra_gated_prompt: |
  Agree first.
  ---
  Really.
widget:
- text: "Once: upon"
---
# Theirs
"""
JOBS = """
output = "release"
sources = [{ source = "source", base_model = "org/tuned" }]
verify.text = "texts.jsonl"
recipes.fp4 = { scheme = "mxfp4", calibration = "texts.jsonl" }
"""


def test_huggingface_hub_and_in_toto_read_a_release(source, texts):
    (source / "README.md").write_text(CARD)
    Path("texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    Path("jobs.toml").write_text(JOBS)
    seen = []
    [job] = narrowcast.batch("jobs.toml", progress=seen.append).jobs
    assert job.status == "passed" and {progress.job for progress in seen} == {"source-fp4"}

    card = ModelCard.load(Path(job.output, "README.md"))
    theirs = ModelCard(CARD).data.to_dict()
    ours = {"base_model": "org/tuned", "base_model_relation": "quantized", "library_name": "transformers"}
    assert card.data.to_dict() == {**theirs, **ours, "tags": [*theirs["tags"], "narrowcast", "mxfp4"]}
    assert card.text.endswith("# Theirs\n") and f"{job.verification.mean_kl:.5f}" in card.text

    message = json_format.Parse(Path(job.output, "narrowcast.intoto.json").read_text(), StatementMessage())
    Statement.copy_from_pb(message).validate()
    provenance = json_format.ParseDict(json_format.MessageToDict(message.predicate), Provenance())
    inputs = provenance.build_definition.resolved_dependencies
    for resource in inputs:
        ResourceDescriptor.copy_from_pb(resource).validate()
    assert {"model.safetensors", "texts.jsonl"} < {resource.name for resource in inputs}
    assert provenance.run_details.builder.version["narrowcast"] == narrowcast.__version__
