import runpy
import sys

from peft import AutoPeftModelForCausalLM

from tests.language_models import make_model
from tests.trl.training import make_tokenizer


def test_the_example_trains_and_saves_an_adapter(tmp_path, monkeypatch):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} w1 {% endfor %}"
    for part in (tokenizer, make_model("llama")):
        part.save_pretrained(tmp_path / "model")
    arguments = [f"--model={tmp_path}/model", f"--output={tmp_path}/out", "--steps=1", "--lora"]
    monkeypatch.setattr(sys, "argv", ["train_smollm2.py", *arguments])
    script = runpy.run_path("examples/train_smollm2.py")
    assert script["trainer"].fallbacks == {}
    assert script["correct"]([[{"content": "2 + 3 is 5."}]] * 2, [5, 3]) == [1, 0]
    saved = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    assert any(weight.any() for name, weight in saved.named_parameters() if "lora_B" in name)
