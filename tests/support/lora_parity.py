"""peft's LoRA on a small timm transformer. Run this file, with peft installed, to store it."""

import numpy as np

from support import parity, vit_parity

PATH = parity.REFERENCES / "lora.npz"
MODEL, RANK, SIZE = "timm_layer_scale", 3, 20


def compute_loss(embedding):
    """Works on both libraries' arrays."""
    return (embedding**3).sum()


def main():
    import peft
    import torch

    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=["attn.qkv", "attn.proj"])
    model = peft.get_peft_model(vit_parity.build_model(MODEL), config).double().eval()
    factors = {
        name.removeprefix("base_model.model.").removesuffix(".default.weight").lower(): parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    for factor in factors.values():
        factor.data.normal_(0, 0.4)
    images = vit_parity.standardize_pixels(
        parity.create_image(SIZE), vit_parity.MEAN, vit_parity.STD
    )
    tokens = model.forward_features(images)[0]
    embedding = torch.cat([tokens[0], tokens[1:].mean(0)])
    compute_loss(embedding).backward()

    arrays = {"embedding": embedding}
    for name, factor in factors.items():
        arrays |= {f"value {name}": factor.T, f"gradient {name}": factor.grad.T}
    for name, tensor in model.merge_and_unload().state_dict().items():
        if ".attn." in name and name.endswith(".weight"):
            arrays[f"merged {name}"] = tensor.T
    np.savez_compressed(PATH, **{key: np.float32(a.detach().numpy()) for key, a in arrays.items()})


if __name__ == "__main__":
    main()
