"""The diffusers classes that cannot be previewed from a config, and why."""

from rewriter.cli.sources.errors import WRITE_A_MODEL_FILE, SourceError

_READS_VALUES = "it reads the values in its tensors, and without weights there are none"
_REASONS = {
    _READS_VALUES: """
        HiDreamImageTransformer2DModel HunyuanVideo15Transformer3DModel Lumina2Transformer2DModel
        NucleusMoEImageTransformer2DModel QwenImage21Transformer2DModel
    """,
    "it opens an autocast, which torch does not have for a model without weights": """
        ErnieImageTransformer2DModel HeliosTransformer3DModel MochiTransformer3DModel
    """,
    "it takes caches, packed sequences or conditions that only its pipeline can build": """
        AnyFlowFARTransformer3DModel Cosmos3OmniTransformer HunyuanVideoFramepackTransformer3DModel
        Ideogram4Transformer2DModel JoyImageEditPlusTransformer3DModel Kandinsky6SRTransformer3DModel
        KandinskyS2VTransformer3DModel MiniMaxH3ImageTransformer2DModel MiniMaxH3Transformer3DModel
        OmniGenTransformer2DModel SanaWMLTX2RefinerTransformer3DModel SanaWMTransformer3DModel
        WanAnimate2Transformer3DModel WanAnimateTransformer3DModel
    """,
}
_OTHER_WORK = """
    AceStepTransformer1DModel DualTransformer2DModel LongCatAudioDiTTransformer MiniMaxMusic3RVQDepthDecoder
    MiniMaxMusic3Transformer1DModel PriorTransformer RFD4ProteinaTransformer StableAudio3DiTModel StableAudioDiTModel
    T5FilmDecoder TransformerTemporalModel
"""
_READ_THEIR_MASK = ("BriaFibo2Transformer2DModel",)


def require_previewable(model_class: type, *, padded: bool) -> None:
    kind = model_class.__name__
    is_denoiser = kind == "UNet2DConditionModel" or model_class.__module__.startswith("diffusers.models.transformers.")
    reasons = [reason for reason, names in _REASONS.items() if kind in names.split()]
    if not is_denoiser or kind in _OTHER_WORK.split():
        reasons.append("inputs are made up only for transformers and 2D UNets that denoise a picture or a video")
    if padded and kind in _READ_THEIR_MASK:
        reasons.append(f"with --padded, {_READS_VALUES}")
    if reasons:
        raise SourceError(f"{kind} cannot be previewed from a config: {reasons[0]}; {WRITE_A_MODEL_FILE}")
