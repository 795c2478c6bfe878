"""Run in any environment: what AutoTokenizer makes of some texts, for each folder given."""

import json
import sys
from importlib.metadata import distributions

import transformers

texts = json.load(sys.stdin)
report = {
    "version": transformers.__version__,
    "has_protobuf": any(package.name == "protobuf" for package in distributions()),
    "details": {},
}
for folder in sys.argv[1:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(texts)["input_ids"]
    report[folder] = ids, tokenizer.batch_decode(ids, skip_special_tokens=True)
    padded = tokenizer(["a", "a b c"], padding=tokenizer.pad_token is not None)
    report["details"][folder] = {
        "size": len(tokenizer),
        "special": tokenizer.all_special_ids,
        "padded": dict(padded),
    }
print(json.dumps(report))
