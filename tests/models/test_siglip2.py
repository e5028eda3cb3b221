import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from coseg_torch.models.siglip2 import Siglip2ImageEncoder, Siglip2TextEncoder

WORDS = ["<pad>", "<unk>", "a", "red", "kayak"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A small random SigLIP from transformers, and a weights directory that holds it."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import SiglipConfig, SiglipModel

    torch.manual_seed(0)
    tower = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = tower | {"vocab_size": len(WORDS), "bos_token_id": None, "eos_token_id": None}
    model = SiglipModel(SiglipConfig(text_config=text, vision_config=tower)).eval().requires_grad_(False)
    directory = tmp_path_factory.mktemp("siglip2")
    save_file(model.state_dict(), directory / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(directory / "tokenizer.json"))
    return model, directory


def test_patch_embeddings_match_transformers(reference, device, precision):
    model, directory = reference
    images = torch.randint(256, (2, 224, 224, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    states = model.vision_model(images.permute(0, 3, 1, 2) / 127.5 - 1).last_hidden_state.reshape(-1, 1, 128)
    expected = model.vision_model.head.attention(states, states, states)[0].view(2, 14, 14, 128)  # one key each
    actual = Siglip2ImageEncoder(directory, device)(images.to(device)).cpu()
    assert F.cosine_similarity(actual, expected, dim=3).min() > 0.999


def test_text_embeddings_match_transformers(reference, device):
    model, directory = reference
    token_ids = torch.tensor([[2, 3, 4] + [0] * 61, [4] * 64])
    expected = model.text_model(token_ids).pooler_output
    actual = Siglip2TextEncoder(directory, device)(["A red KAYAK", "kayak " * 100]).cpu()
    assert F.cosine_similarity(actual, expected).min() > 0.999
    torch.testing.assert_close(actual.norm(dim=1), torch.ones(2))
