"""Whether vLLM's TPU backend can run a model, and what it must be told to do so."""

from dataclasses import dataclass
from typing import Literal

from tpuctl.preflight import memory
from tpuctl.preflight import model_traits as traits
from tpuctl.preflight.backends import FOUR_BIT_EXPERTS, JAX, PYTORCH, Backend, Format
from tpuctl.preflight.check import Check
from tpuctl.preflight.model_facts import ModelFacts
from tpuctl.preflight.needs import Needs
from tpuctl.recipe.accelerators import Accelerator
from tpuctl.recipe.server_args import Args, json_flag, with_json_value

_LOADER = "MODEL_IMPL_TYPE"
_ATTENTION_BY_DATA = ("sharding", "sharding_strategy", "enable_dp_attention")
_FLOAT16 = ("float16", "half")
_COMPANIONS = {  # vLLM refuses to start with one and not the other
    "enable-auto-tool-choice": ("tool-call-parser", "NAME"),
    "enable-log-outputs": ("enable-log-requests", "true"),
    "lora-modules": ("enable-lora", "true"),
}
_OTHER_WEIGHTS = "Use the model's unquantised weights, or an AWQ or FP8 copy."


def task_under(args: Args, facts: ModelFacts | None) -> str | None:
    """Return what vLLM does with a model under these flags."""
    if args.get("runner") == "generate":
        return traits.GENERATE
    if (stated := args.get("convert")) in (traits.EMBED, traits.CLASSIFY):
        return str(stated)
    overridden = traits.read_task(
        traits.read_architectures(json_flag(args, "hf-overrides")), lambda name: None
    )
    own = facts.task if facts else None
    task = overridden if overridden != traits.GENERATE else own
    return traits.EMBED if task == traits.GENERATE and args.get("runner") == "pooling" else task


def modalities_taken(args: Args, facts: ModelFacts | None) -> list[str]:
    """Return what a model takes besides text under these flags."""
    kinds = facts.modalities if facts and not args.get("language-model-only") else ()
    return [kind for kind in kinds if json_flag(args, "limit-mm-per-prompt").get(kind) != 0]


@dataclass(frozen=True)
class Support:
    model: str
    facts: ModelFacts | None
    tpu: Accelerator | None
    backend: Backend
    needs: Needs

    def review(self) -> None:
        """Add the model's settings, doubts and refusals to `needs`."""
        self._task()
        self._review_shape()
        self._quantisation()
        self._attention()
        self._modalities()
        self._adapters()
        self._companions()
        if self.facts and len(self.facts.architectures) > 1:
            self.needs.set_variable(_LOADER, PYTORCH, "vLLM chooses no loader for several architectures")
        self._review_dtype()

    @property
    def format(self) -> Format | None:
        return self.backend.formats.get(self._format_name or "")

    @property
    def _architecture(self) -> str | None:
        return next(iter(self._overriding or (self.facts.architectures if self.facts else ())), None)

    @property
    def _overriding(self) -> tuple[str, ...]:
        """The architectures that --hf-overrides puts in place of the model's."""
        return traits.read_architectures(json_flag(self.needs.stated_args, "hf-overrides"))

    @property
    def _format_name(self) -> str | None:
        """The key in the backend's formats, or None for weights that are not quantised."""
        facts = self.facts
        flag = self.needs.stated_args.get("quantization")
        if not (facts and facts.quantisation):
            return traits.method_called(flag.lower()) if isinstance(flag, str) and flag != "None" else None
        method = facts.quantisation.method
        scheme = facts.quantisation.scheme
        if method == "fp8" and facts.model_type == "deepseek_v4":
            return "deepseek_v4_fp8"
        if method == "mxfp4" and facts.model_type not in ("gpt_oss", ""):
            return "mxfp4 outside gpt-oss"
        if method != "compressed-tensors" or not scheme:
            return method
        return FOUR_BIT_EXPERTS if facts.experts and scheme.startswith("int4") else f"{method} {scheme}"

    def _task(self) -> None:
        args = self.needs.stated_args
        task = task_under(args, self.facts)
        if task == traits.LABEL_TOKENS:
            self._warn(f"{self.model} scores each token, and vLLM offers no route for that on a TPU.")
        if task not in (traits.EMBED, traits.CLASSIFY):
            return
        if task == traits.CLASSIFY and self.facts and self.facts.has_token_types:
            self._warn(
                f"On a TPU, vLLM gives {self.model} no token types, so a pair of texts gets another score "
                "than the model was trained to give.",
                "For reranking, use a model that has none, such as one built on XLM-RoBERTa or Qwen3.",
            )
        if args.get("convert", "auto") == "auto":
            self.needs.set_flag(
                "convert", task, "a TPU serves only the routes of the task that this flag names"
            )
        has_jax_code = task == traits.EMBED and self._architecture in self.backend.jax_embedders
        if self._architecture in self.backend.jax_architectures and not has_jax_code:
            self.needs.set_variable(_LOADER, PYTORCH, f"the JAX loader does not {task} with this model")

    def _review_shape(self) -> None:
        """Require the PyTorch loader if the architecture's JAX code is for a model of another shape."""
        facts = self.facts
        architecture = self._architecture
        if not (facts and architecture):
            return
        shape = (facts.layers, facts.heads)
        lacks_experts = facts.experts and architecture in self.backend.jax_dense
        if lacks_experts or self.backend.jax_shapes.get(architecture, shape) != shape:
            self._require_pytorch(
                f"the JAX code of {architecture} is for a model of another shape", falls_back=True
            )

    def _quantisation(self) -> None:
        name = self._format_name
        form = self.format
        if name is None:
            return
        if not form:
            self._unlisted_format(name)
            return
        architecture = self._architecture
        is_stored = bool(self.facts and self.facts.quantisation)
        by_qwix = "quantization" in json_flag(self.needs.stated_args, "additional-config")  # JAX's own way
        jax_has_it = JAX in form.loaders and not (
            is_stored and not by_qwix and architecture in self.backend.jax_unquantised
        )
        if PYTORCH not in form.loaders:
            is_native = architecture is None or architecture in self.backend.jax_architectures
            if not (jax_has_it and is_native):
                self._refuse(f"cannot load {name} weights for {architecture or self.model}", _OTHER_WEIGHTS)
                return
        elif not jax_has_it:
            # The JAX loader refuses a method that it lacks before it would fall back to the other.
            falls_back = name.startswith("compressed-tensors") or JAX in form.loaders
            self._require_pytorch(f"the JAX loader cannot load these {name} weights", falls_back)
        if self.tpu and self.tpu.generation not in form.made_for:
            made_for = ", ".join(form.made_for)
            outcome = "may not compile"
            if self.tpu.generation in form.converted_on:
                outcome = "are converted as they are used, which is slower"
            self._warn(
                f"Upstream recommends {name} weights for {made_for}. "
                f"On a {self.tpu.generation} they {outcome}.",
                "Use such a TPU, or the model's unquantised weights.",
            )

    def _unlisted_format(self, name: str) -> None:
        if name and not name.startswith("compressed-tensors"):
            self._refuse(f"cannot load {name} weights on a TPU, and {self.model} has them", _OTHER_WEIGHTS)
        else:
            how = f"as {name}" if name else "by a method that its config does not name"
            self._warn(f"{self.model} is quantised {how}, which vLLM may not load on a TPU.", _OTHER_WEIGHTS)

    def _attention(self) -> None:
        needs = self.needs
        attention = self.facts and self.facts.attention
        if attention == traits.ENCODER_DECODER:
            self._refuse(f"has no cross-attention on a TPU, which {self.model} needs", "Use a decoder model.")
        if attention == traits.LATENT and not needs.is_on("VLLM_MLA_DISABLE"):
            why = "vLLM refuses latent attention without it"
            needs.set_variable("NEW_MODEL_DESIGN", "1", why)
            by_data = memory.sharding(needs.stated_args).get(_ATTENTION_BY_DATA[-1])
            if by_data is None:
                self._split_attention_by_data(why)
            if by_data is False or not needs.is_on("NEW_MODEL_DESIGN"):
                self._refuse(
                    "runs latent attention only with NEW_MODEL_DESIGN=1 and enable_dp_attention, "
                    "and the recipe turns one off",
                    "Leave both out, and tpuctl sets them.",
                )

    def _split_attention_by_data(self, why: str) -> None:
        args = self.needs.stated_args
        if "config" in args and not json_flag(args, "additional-config"):  # ours would replace the file's
            self._warn(
                f"{self.model} needs enable_dp_attention in the additional-config of {args['config']}.",
                "Send that file with install.files, and tpuctl sees to it.",
            )
        else:
            self.needs.set_flag(*with_json_value(args, "additional-config", _ATTENTION_BY_DATA, True), why)

    def _modalities(self) -> None:
        args = self.needs.stated_args
        taken = modalities_taken(args, self.facts)
        # It is not set unasked: vLLM refuses it when one image is longer than a batch.
        if taken and not args.get("disable-chunked-mm-input"):
            self._warn(
                f"{self.model} takes {' and '.join(taken)} input, which may fail on a TPU when it is split.",
                "Add --set serve.args.disable-chunked-mm-input=true, with a max-num-batched-tokens that "
                "holds the largest item. For text alone: --set serve.args.language-model-only=true",
            )

    def _companions(self) -> None:
        args = self.needs.stated_args
        for flag, (needed, value) in _COMPANIONS.items():
            if args.get(flag) and not args.get(needed):
                self._refuse(f"takes --{flag} only with --{needed}", f"Add --set serve.args.{needed}={value}")

    def _adapters(self) -> None:
        needs = self.needs
        args = {**needs.stated_args, **needs.args}
        if not args.get("enable-lora"):
            return
        self._require_pytorch("the JAX loader has no LoRA", falls_back=True)
        in_one_process = needs.variable("TPU_MULTIPROCESS_DP") and not needs.is_on("TPU_MULTIPROCESS_DP")
        is_latent = self.facts and self.facts.attention == traits.LATENT
        splits_attention = is_latent and memory.sharding(args).get(_ATTENTION_BY_DATA[-1])
        if in_one_process and memory.degree(args, "data") > 1:
            self._refuse("has no LoRA with data parallelism in one process", "Remove data-parallel-size.")
        elif splits_attention and memory.degree(args, "tensor") > 1:
            self._refuse("has no LoRA with latent attention on several devices", "Merge the adapter in.")

    def _review_dtype(self) -> None:
        """Set or check --dtype.

        The PyTorch loader takes only bfloat16, and the TPU's kernels lack float16.
        """
        args = {**self.needs.stated_args, **self.needs.args}
        facts = self.facts
        stated = args.get("dtype", "auto")
        by_pytorch = self._is_loaded_by_pytorch
        hint = "Remove dtype, or set it to bfloat16."
        if stated == "auto" and facts and "config" not in args:
            # vLLM takes a pooling model's float32 down to float16, and any other's to bfloat16.
            is_pooling = "convert" in args or facts.task not in (None, traits.GENERATE)
            may_be_half = facts.dtype != "bfloat16" and (is_pooling or (by_pytorch and not facts.dtype))
            if facts.dtype == "float16" or may_be_half:
                self.needs.set_flag("dtype", "bfloat16", "vLLM would take float16, which a TPU cannot run")
        elif stated in (*_FLOAT16, "float32", "float") and by_pytorch:
            if self._format_name in (None, "awq"):
                self._refuse(f"cannot load {self.model} as {stated} on a TPU", hint)
            else:
                self._warn(f"vLLM may not load {self.model} as {stated} on a TPU.", hint)
        elif stated in _FLOAT16:
            self._warn("The TPU's kernels may not compile for float16.", hint)

    @property
    def _is_loaded_by_pytorch(self) -> bool:
        loader = self.needs.variable(_LOADER)
        architecture = self._architecture
        if loader == PYTORCH or (loader != JAX and architecture in self.backend.pytorch_first):
            return True
        return bool(architecture) and architecture not in self.backend.jax_architectures

    def _require_pytorch(self, why: str, falls_back: bool) -> None:
        """Select the PyTorch loader, and report a recipe that selects another.

        `falls_back`: whether a model that has no JAX code gets the PyTorch loader by itself.
        """
        self.needs.set_variable(_LOADER, PYTORCH, why)
        loader = self.needs.variable(_LOADER)
        architecture = self._architecture
        if loader == PYTORCH or (loader != JAX and architecture in self.backend.pytorch_first):
            return
        if falls_back and architecture and architecture not in self.backend.jax_architectures:
            return
        message = f"env.{_LOADER} is {loader}, and {why}."
        status: Literal["fail", "warning"] = "fail" if architecture or not falls_back else "warning"
        self.needs.checks.append(Check("backend", status, message, "Remove it, and tpuctl sets it."))

    def _refuse(self, what: str, hint: str) -> None:
        self.needs.checks.append(Check("backend", "fail", f"vLLM {self.backend.version} {what}.", hint))

    def _warn(self, message: str, hint: str | None = None) -> None:
        self.needs.checks.append(Check("backend", "warning", message, hint))
