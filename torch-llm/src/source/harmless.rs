//! What a model's files may have that nothing reads. Any other setting of the model, or tensor, is refused.
//!
//! A name belongs here only if transformers, or llama.cpp for GGUF, gives the same scores and tokens without it.
//! A `*` at either end stands for any text.

const KEYS: &[&str] = &[
    // Where the file came from, and notes for other programs.
    "_* *_version architectures auto_map name_or_path model_name base_model* is_llama_config",
    "processor_class custom_pipelines",
    "transformers.js_config unsloth* neuron* llamafactory* license* comment* description",
    // How transformers loads and runs it, and what else it returns.
    "dtype torch_dtype use_bfloat16 bf16 fp16 torchscript tf_legacy_loss use_cache cache_* max_cache_len",
    "attn_implementation use_flash_att* flash_att* pretraining_tp chunk_size_feed_forward device_map",
    "output_attentions output_hidden_states output_scores output_logits return_dict* num_return_sequences",
    "compile_config disable_compile low_memory prefill_chunk_size is_decoder tie_encoder_decoder",
    "trust_remote_code use_mrope use_fused_* fuse_* tensor_parallel_* sequence_parallel",
    "attention_softmax_in_fp32 masked_softmax_fusion output_router_logits",
    // Training, and heads for other tasks.
    "initializer_range *dropout *_pdrop *dropout_prob gradient_checkpointing neftune_noise_alpha",
    "id2label label2id num_labels problem_type finetuning_task task_specific_params prefix",
    // Other names for the longest context.
    "max_sequence_length max_seq_len* seq_length model_max_length",
    // The ids of tokens that the tokenizer puts in, or that only batches need. The end tokens are read.
    "*_token_id",
    // How transformers draws a reply by default. `sampling.rs` reads those that `Reply` has.
    "do_sample temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff repetition_penalty",
    "presence_penalty frequency_penalty max_length max_new_tokens max_time renormalize_logits",
    "remove_invalid_values chat_format",
    // For beams, encoders and drafts, each of which another key would have to turn on.
    "early_stopping length_penalty diversity_penalty encoder_* assistant_* num_assistant_* is_assistant",
    "target_lookbehind prompt_lookup_num_tokens max_matching_ngram_size",
    // Notes on the tokenizer, which has files of its own.
    "tokenizer_model_max_length tokenizer_padding_side tokenizer_name padding_side add_bos_token add_eos_token",
    // GGUF's that llama.cpp has no use for in these families.
    "*.vocab_size *.tensor_data_layout *.pooling_type *.attention.sliding_window",
    "*.attention.layer_norm_epsilon *.rope.scaling.finetuned",
    "tokenizer.chat_template* tokenizer.huggingface.json tokenizer.ggml.token_type_count",
    "tokenizer.ggml.add_sep_token tokenizer.ggml.remove_extra_whitespaces tokenizer.ggml.precompiled_charsmap",
    "tokenizer.ggml.added_tokens tokenizer.ggml.add_padding_token tokenizer.ggml.add_unknown_token",
];

/// Older versions of transformers saved what the config determines.
const TENSORS: &[&str] = &["*rotary_emb.inv_freq *rotary_emb.cos_cached *rotary_emb.sin_cached"];

pub(super) fn is_among(name: &str, lines: &[&str]) -> bool {
    lines.iter().flat_map(|line| line.split(' ')).any(|pattern| {
        pattern == name
            || pattern.strip_prefix('*').is_some_and(|end| name.ends_with(end))
            || pattern.strip_suffix('*').is_some_and(|start| name.starts_with(start))
    })
}

pub(super) fn is_key(name: &str) -> bool {
    is_among(name, KEYS)
}

pub(crate) fn is_tensor(name: &str) -> bool {
    is_among(name, TENSORS)
}
