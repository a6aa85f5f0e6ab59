"""Tiny vision-language models with real processors, records with media, and their plain documents."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
import transformers as tf
from PIL import Image
from tokenizers.processors import TemplateProcessing
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE
from transformers.video_utils import VideoMetadata

from hp_testkit.oracle import Chat, Document, make_chats
from hp_testkit.tiny import HYBRIDS, tiny_config, tiny_tokenizer, with_large_weights

# The oldest transformers that hp admits lacks it.
_QWEN4 = ("qwen4",) if "qwen4" in tf.CONFIG_MAPPING else ()
WITH_VIDEO = ("smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe", "gemma4", *_QWEN4)
FRAMES, FPS = 4, 2

_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4}
_QWEN_TOKENS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
_INDEXED = HYBRIDS["qwen3_5_text"] | {"hc_count": 2, "hc_lowrank": 4}
_INDEXED |= {"indexer_n_heads": 2, "indexer_head_dim": 8, "indexer_budget": 1024}
_SMOL_TOKENS = {"image": "<image>", "fake_image": "<fake_token_around_image>", "global_image": "<global-img>"}
_SMOL_TOKENS |= {"end_of_utterance": "<end_of_utterance>"}


def _chatml(image: str, video: str = "") -> str:
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}"
        f"{{% if p.type == 'image' %}}{image}{{% elif p.type == 'video' %}}{video}"
        "{% else %}{{ p.text }}{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def _tokenizer(named: dict[str, str]) -> Any:
    return tiny_tokenizer(None, extra_special_tokens={f"{name}_token": text for name, text in named.items()})


def _text(family: str, tokenizer: Any, **changes: Any) -> dict[str, Any]:
    return tiny_config(family, vocab_size=len(tokenizer), **changes).to_dict()


def _smol(family: str, language: str, changes: dict[str, Any]) -> tuple[Any, Any]:
    tokenizer, tile = _tokenizer(_SMOL_TOKENS), {"max_image_size": {"longest_edge": 16}}
    tokenizer.eos_token, options = "<end_of_utterance>", {"chat_template": DEFAULT_CHAT_TEMPLATE}
    if family == "smolvlm":
        images = tf.SmolVLMImageProcessor(size={"longest_edge": 32}, **tile)
        videos = tf.SmolVLMVideoProcessor(size={"longest_edge": 16}, num_frames=FRAMES, fps=FPS, **tile)
        processor = tf.SmolVLMProcessor(images, tokenizer, videos, image_seq_len=4, **options)
    else:
        images = tf.Idefics3ImageProcessor(size={"longest_edge": 32}, **tile)
        processor = tf.Idefics3Processor(images, tokenizer, image_seq_len=4, **options)
    text = _text(
        language, tokenizer, max_position_embeddings=2048, eos_token_id=tokenizer.eos_token_id, **changes
    )
    ids = {"image_token_id": tokenizer.image_token_id, "pad_token_id": 0}
    return processor, tf.AutoConfig.for_model(family, text_config=text, vision_config=_TOWER, **ids)


def _llava(family: str, language: str, changes: dict[str, Any]) -> tuple[Any, Any]:
    tokenizer = _tokenizer({"image": "<image>"})
    # As in LLaVA-1.5, the tokenizer adds a first token that the template lacks.
    tokenizer.bos_token = "<|endoftext|>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    images = tf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    processor = tf.LlavaProcessor(
        images, tokenizer, 4, "default", _chatml("<image>\n"), num_additional_image_tokens=1
    )
    return processor, tf.LlavaConfig(
        vision_config=_TOWER | {"model_type": "clip_vision_model"},
        text_config=_text(language, tokenizer, **changes),
        image_token_index=tokenizer.image_token_id,
    )


def _gemma(family: str, language: str, changes: dict[str, Any]) -> tuple[Any, Any]:
    tokenizer = _tokenizer(
        {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"}
    )
    images = tf.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    processor = tf.Gemma3Processor(images, tokenizer, _chatml("<start_of_image>"), image_seq_length=16)
    return processor, tf.Gemma3Config(
        vision_config=_TOWER | {"vision_use_head": False},
        text_config=_text("gemma3_text", tokenizer, **changes),
        mm_tokens_per_image=16,
        **{f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("image", "boi", "eoi")},
    )


def _qwen(family: str, language: str, changes: dict[str, Any]) -> tuple[Any, Any]:
    tokenizer = _tokenizer(_QWEN_TOKENS)
    sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2048}}
    template = _chatml(
        *(f"<|vision_start|>{_QWEN_TOKENS[kind]}<|vision_end|>" for kind in ("image", "video"))
    )
    tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 4}
    tower |= {"out_hidden_size": 32}
    if family != "qwen2_5_vl":
        make, videos = tf.Qwen3VLProcessor, tf.Qwen3VLVideoProcessor(**sizes)
        tower |= {"num_position_embeddings": 16}
        tower |= {"deepstack_visual_indexes": [0, 1]} if family == "qwen3_vl" else {}
    else:
        make, videos = tf.Qwen2_5_VLProcessor, tf.Qwen2VLVideoProcessor(**sizes)
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    rope |= {"partial_rotary_factor": 0.5} if family.startswith(("qwen3_5", "qwen4")) else {}
    extra = {"qwen3_vl": {"head_dim": 8}, "qwen4": _INDEXED}.get(family, {})
    text = _text(f"{family}_text", tokenizer, rope_parameters=rope, **extra, **changes)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in _QWEN_TOKENS}
    processor = make(tf.Qwen2VLImageProcessor(**sizes), tokenizer, videos, template)
    return processor, tf.AutoConfig.for_model(family, text_config=text, vision_config=tower, **ids)


def _gemma4(family: str, language: str, changes: dict[str, Any]) -> tuple[Any, Any]:
    names = {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>", "video": "<|video|>"}
    tokenizer = _tokenizer(names | {"audio": "<|audio|>", "boa": "<|audio>", "eoa": "<audio|>"})
    sizes = {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    parts = tf.Gemma4AudioFeatureExtractor(), tf.Gemma4ImageProcessor(**sizes), tokenizer
    processor = tf.Gemma4Processor(
        *parts, tf.Gemma4VideoProcessor(**sizes), _chatml("<|image|>", "<|video|>")
    )
    own = {"vocab_size_per_layer_input": len(tokenizer), "pad_token_id": 0, "max_position_embeddings": 2048}
    tower = {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2}
    return processor, tf.Gemma4Config(
        text_config=_text(
            "gemma4_text", tokenizer, **own | {"use_bidirectional_attention": "vision"} | changes
        ),
        vision_config=_TOWER | tower | {"position_embedding_size": 64},
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in (*names, "audio")},
    )


def _mistral(family: str, language: str, changes: dict[str, Any]) -> tuple[Any, Any]:
    tokenizer = _tokenizer({"image": "[IMG]", "image_break": "[IMG_BREAK]", "image_end": "[IMG_END]"})
    images = tf.PixtralImageProcessor(size={"longest_edge": 32}, patch_size={"height": 4, "width": 4})
    processor = tf.PixtralProcessor(images, tokenizer, 4, 2, _chatml("[IMG]"))
    # Ministral 3 scales its queries by their positions.
    rope = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 32.0, "original_max_position_embeddings": 16}
    rope |= {"llama_4_scaling_beta": 0.5}
    return processor, tf.Mistral3Config(
        vision_config=_TOWER | {"model_type": "pixtral", "image_size": 32, "head_dim": 8},
        text_config=_text("ministral3", tokenizer, head_dim=8, rope_parameters=rope, **changes),
        image_token_index=tokenizer.image_token_id,
    )


def _lfm(family: str, language: str, changes: dict[str, Any]) -> tuple[Any, Any]:
    names = {"image": "<image>", "image_start": "<|image_start|>", "image_end": "<|image_end|>"}
    tokenizer = _tokenizer(names | {"image_thumbnail": "<|img_thumbnail|>"})
    sizes = {"min_image_tokens": 2, "max_image_tokens": 6, "encoder_patch_size": 4, "tile_size": 16}
    images = tf.Lfm2VlImageProcessor(**sizes, max_tiles=4, size={"height": 16, "width": 16})
    return tf.Lfm2VlProcessor(images, tokenizer, _chatml("<image>")), tf.Lfm2VlConfig(
        vision_config=_TOWER | {"num_patches": 16, "vision_use_head": False},
        text_config=_text("lfm2", tokenizer, **changes),
        image_token_id=tokenizer.image_token_id,
        projector_hidden_size=24,
    )


_MAKERS = {
    **dict.fromkeys(("idefics3", "smolvlm"), _smol),
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe", *_QWEN4), _qwen),
    **{"llava": _llava, "gemma3": _gemma, "gemma4": _gemma4, "mistral3": _mistral, "lfm2_vl": _lfm},
}
FAMILIES = tuple(_MAKERS)


def save_tiny_vlm(folder: Path, family: str, language: str = "llama", **changes: Any) -> Path:
    """`language` is the decoder's family, where that is free, and `changes` are to its config."""
    processor, config = _MAKERS[family](family, language, changes)
    with_large_weights(lambda: tf.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def picture(width: int, height: int, seed: int = 0) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def write_video(file: Path, frames: Sequence[Image.Image], codec: str = "ffv1", **options: str) -> Path:
    with av.open(str(file), "w") as container:
        stream: Any = container.add_stream(codec, FPS, options)
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = "bgr0" if codec == "ffv1" else "yuv420p"
        for frame in (*map(av.VideoFrame.from_image, frames), None):
            container.mux(stream.encode(frame))
    return file


def write_mixed_records(folder: Path, *, video: bool) -> tuple[Path, list[Chat]]:
    """Eleven records as LLaVA writes them, and as typed parts. The second step of five has no media."""
    chats, records = make_chats(11), []
    kinds = {
        0: ["image"],
        1: ["image", "image"],
        3: ["video"] if video else ["image"],
        4: ["image"],
        10: ["image"],
    }
    for number, chat in enumerate(chats):
        record: dict[str, Any] = {"conversations": [{"from": t["role"], "value": t["content"]} for t in chat]}
        for turn in chat:
            turn["content"] = [{"type": "text", "text": turn["content"]}]
        for index, kind in enumerate(kinds.get(number, ())):
            name, seed = f"{number}_{index}.{'png' if kind == 'image' else 'mkv'}", 10 * number + index
            if kind == "image":
                value: Any = picture(20 + 9 * index + number, 30 - number, seed)
                value.save(folder / name)
            else:
                value = [picture(24, 16, 100 + frame) for frame in range(FRAMES)]
                write_video(folder / name, value)
            # The second one follows the text, in the last question.
            at = -2 if index else 0
            text = record["conversations"][at]["value"]
            record["conversations"][at]["value"] = f"{text}<{kind}>" if index else f"<{kind}>{text}"
            chat[at]["content"].insert(9 if index else 0, {"type": kind, kind: value})
            record.setdefault(f"{kind}s", []).append(name)
        records.append(record)
    (folder / "mixed.json").write_text(json.dumps(records))
    return folder / "mixed.json", chats


def as_documents(folder: Path, chats: Sequence[Chat]) -> list[Document]:
    """Through the processor's own call. An answer runs from its header to the end token."""
    processor, documents = tf.AutoProcessor.from_pretrained(folder), []
    tokenizer = processor.tokenizer
    header = tokenizer.encode(
        "Assistant:" if "utterance" in tokenizer.eos_token else "<|im_start|>assistant\n",
        add_special_tokens=False,
    )
    for chat in chats:
        parts = [part for turn in chat for part in turn["content"]]
        media: dict[str, Any] = {}
        if images := [part["image"] for part in parts if part["type"] == "image"]:
            media["images"] = [images]
        if videos := [np.stack(part["video"]) for part in parts if part["type"] == "video"]:
            about = [
                VideoMetadata(len(v), FPS, v.shape[2], v.shape[1], len(v) / FPS, None, list(range(len(v))))
                for v in videos
            ]
            media |= {"videos": [videos], "video_metadata": about, "do_sample_frames": False}
        arguments = dict(processor(text=[processor.apply_chat_template(chat)], return_tensors="pt", **media))
        ids, learning, weights = arguments.pop("input_ids")[0].tolist(), False, []
        for at, token in enumerate(ids):
            learning = learning or ids[max(at - len(header), 0) : at] == header
            weights.append(float(learning))
            learning = learning and token != tokenizer.eos_token_id
        documents.append(Document(torch.tensor(ids), torch.tensor(weights), arguments))
    return documents
