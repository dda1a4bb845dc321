"""An export under transformers."""

import copy
import json
import tarfile

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, Qwen2ForCausalLM

from longcarry.configs.errors import UserError
from longcarry.kernels.checks import relative_error
from longcarry.launch.saved import open_model
from longcarry.model.hub.cache import StateCache
from longcarry.model.hub.export import CODE
from tests.model.trained import SIZES, edit_config, export, load, logits_of, random_tokens
from tests.support import ROOT, lively, shape

TOKENS = random_tokens(3, 30)
LENGTHS = [30, 1, 13]
TOKENS[:, 20] = 256  # an EOS, which is also the padding, starts nothing
RIGHT = (torch.arange(30) < torch.tensor(LENGTHS)[:, None]).long()
LEFT = RIGHT.flip(1)
GREEDY = {"max_new_tokens": 12, "min_new_tokens": 12}


@pytest.fixture(scope="module")
def decoder():
    return lively(shape(**SIZES)).cpu()


@pytest.fixture(scope="module")
def folder(decoder, tmp_path_factory):
    return export(decoder, tmp_path_factory.mktemp("export"))


@pytest.fixture(scope="module")
def model(folder):
    return load(folder).requires_grad_(False)


@pytest.mark.parametrize("mask", [LEFT, RIGHT], ids=["left", "right"])
def test_a_padded_batch_gives_the_logits_and_loss_of_its_rows_alone(decoder, model, mask):
    output = model(TOKENS, mask, labels=TOKENS)
    rows = [row[kept == 1] for row, kept in zip(TOKENS, mask, strict=True)]
    alone = [logits_of(decoder, row[None])[0] for row in rows]
    assert relative_error(output.logits[mask == 1], torch.cat(alone)) < 1e-5
    loss = F.cross_entropy(torch.cat([logits[:-1] for logits in alone]), torch.cat([row[1:] for row in rows]))
    assert output.loss.item() == pytest.approx(loss.item(), rel=1e-5)


def test_a_position_id_of_0_is_a_start(decoder, model):
    logits = model(TOKENS, position_ids=torch.cat([torch.arange(11), torch.arange(19)])[None]).logits
    assert relative_error(logits, torch.cat([logits_of(decoder, part) for part in TOKENS.split([11, 19], 1)], 1)) < 1e-5


def test_a_cache_carries_on_one_token_at_a_time(model):
    cache = StateCache()
    whole = model(TOKENS, LEFT).logits
    steps = [model(TOKENS[:, t : t + 1], LEFT[:, : t + 1], past_key_values=cache).logits for t in range(30)]
    assert relative_error(torch.cat(steps, 1)[LEFT == 1], whole[LEFT == 1]) < 1e-5
    assert relative_error(model(TOKENS, LEFT, logits_to_keep=1).logits, whole[:, -1:]) < 1e-5


@pytest.mark.parametrize("beams", [1, 3])
def test_generate_is_the_same_without_a_cache_and_for_a_row_alone(model, beams):
    together = model.generate(TOKENS, attention_mask=LEFT, num_beams=beams, **GREEDY)
    assert torch.equal(
        together, model.generate(TOKENS, attention_mask=LEFT, num_beams=beams, use_cache=False, **GREEDY)
    )
    for row, length in enumerate(LENGTHS):
        alone = model.generate(TOKENS[row : row + 1, -length:], num_beams=beams, **GREEDY)
        assert torch.equal(alone[0, -12:], together[row, -12:])


def test_generate_goes_on_from_a_copy_of_a_prompts_cache(model):
    cache = model(TOKENS[:, :20]).past_key_values
    expected = model.generate(TOKENS, **GREEDY)
    for _ in range(2):
        assert torch.equal(model.generate(TOKENS, past_key_values=copy.deepcopy(cache), **GREEDY), expected)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda model: model(TOKENS).past_key_values.crop(-1), "cannot be cropped"),
        (lambda model: model(TOKENS, past_key_values=model(TOKENS, RIGHT).past_key_values), "after right padding"),
        (lambda model: model.generate(TOKENS, attention_mask=RIGHT, **GREEDY), "after right padding"),
        (lambda model: model(TOKENS, torch.arange(30).expand(3, -1) != 9), "a gap in the mask"),
        (lambda model: model(TOKENS, position_ids=2 * torch.arange(30)[None]), "count up by one"),
        (lambda model: model(TOKENS, LEFT[:, None, None]), "attention_mask must be"),
        (lambda model: model(TOKENS, past_key_values=DynamicCache()), "cannot hold recurrent state"),
        (lambda model: model(TOKENS[:1], past_key_values=model(TOKENS).past_key_values), "the cache has 3 rows"),
        (lambda model: model(TOKENS, output_hidden_states=True), "do not offer output_hidden_states"),
        (lambda model: model.generate(TOKENS[:1], prompt_lookup_num_tokens=2, **GREEDY), "only supports"),
    ],
)
def test_what_recurrent_state_cannot_do_is_refused(model, attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt(model)


@pytest.mark.parametrize("tied", [True, False])
def test_it_learns_and_saves_as_an_export_with_no_copy_of_the_code(tmp_path, tied):
    model = load(export(lively(shape(**SIZES, tie_word_embeddings=tied)), tmp_path / "first")).train()
    before = model(TOKENS, LEFT, labels=TOKENS).loss
    before.backward()
    torch.optim.AdamW(model.parameters(), 1e-3, fused=True).step()
    assert model.eval()(TOKENS, LEFT, labels=TOKENS).loss < before
    model.save_pretrained(tmp_path / "second")
    load(tmp_path / "second").save_pretrained(tmp_path / "third")
    assert [path.read_text() for path in (tmp_path / "third").glob("*.py")] == [CODE.read_text()]
    assert relative_error(logits_of(open_model(str(tmp_path / "third"))[0], TOKENS), model(TOKENS).logits) < 1e-5


def test_from_config_gives_our_initial_weights(model):
    fresh = AutoModelForCausalLM.from_config(model.config, trust_remote_code=True).model
    assert (fresh.injectors["1"].lambda_ == -4).all() and fresh.lm_head.weight is fresh.embed_tokens.weight


def test_an_export_in_bf16(decoder, tmp_path):
    model = load(export(decoder, tmp_path, dtype=torch.bfloat16))
    assert model.dtype == torch.bfloat16
    assert relative_error(model(TOKENS).logits, logits_of(decoder, TOKENS)) < 5e-2


@pytest.mark.parametrize("biased_and_tied", [True, False])
def test_without_memory_or_sinks_it_is_a_stock_qwen2_with_its_window(tmp_path, biased_and_tied):
    switches = {"attention_bias": biased_and_tied, "tie_word_embeddings": biased_and_tied, "rope_theta": 300}
    decoder = lively(shape(**SIZES, **switches, dsrn=None, moda=None, sinks=0)).cpu()
    model, report = AutoModelForCausalLM.from_pretrained(export(decoder, tmp_path), output_loading_info=True)
    assert type(model) is Qwen2ForCausalLM and not any(report.values())
    assert relative_error(model(TOKENS).logits, logits_of(decoder, TOKENS)) < 1e-5
    assert relative_error(logits_of(open_model(str(tmp_path))[0], TOKENS), logits_of(decoder, TOKENS)) < 1e-5


@pytest.mark.parametrize(("sinks", "trusted"), [(2, True), (0, True), (0, None)])
def test_transformers_gives_the_ids_of_the_bytes_tokenizer(tmp_path, sinks, trusted):
    export(lively(shape(**SIZES, dsrn=None, moda=None, sinks=sinks)), tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=trusted)
    text = "".join(map(chr, range(300))) + " e\u0301 , 語 🙂"  # Qwen2's own class would compose the accent
    assert tokenizer(text).data == {"input_ids": list(text.encode()), "attention_mask": [1] * len(text.encode())}
    assert (tokenizer.decode(list(text.encode())), tokenizer.eos_token_id, tokenizer.pad_token_id) == (text, 256, 256)


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(decoder, folder, tmp_path):
    with pytest.raises(UserError, match="not an empty folder"):
        export(decoder, folder)
    headless = lively(decoder.config)
    del headless.norm
    with pytest.raises(KeyError):
        export(headless, tmp_path, shard_bytes=50_000)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("version", [1])
def test_a_released_export_gives_the_logits_that_it_gave(tmp_path, version):
    with tarfile.open(ROOT / f"tests/fixtures/export-{version}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    then = load_file(tmp_path / "expected.safetensors")
    folder = tmp_path / "export"
    assert json.loads((folder / "config.json").read_text())["longcarry"]["version"] == version
    assert relative_error(load(folder)(then["tokens"]).logits, then["logits"]) < 1e-5
    assert relative_error(logits_of(open_model(str(folder))[0], then["tokens"]), then["logits"]) < 1e-5
    edit_config(folder, longcarry={"version": 99})
    with pytest.raises(UserError, match="upgrade longcarry"):
        load(folder)
