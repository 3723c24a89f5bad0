"""The flags of vLLM 0.32 and vLLM-Omni 0.32 that are refused, each with what to use or why it has no meaning.

A name is matched whole. One that ends in * stands for a family of flags.
"""

_ADVICE = {
    # Where the work runs.
    "for several machines, use --distributed-executor-backend ray": """
        stage_id replica_id headless omni_master_* -oma -omp omni_replica_address -ora strategy_config
        master_addr master_port nnodes -n node_rank -r""",
    "use --num-replicas, with --distributed-executor-backend ray for several machines; one server balances them": """
        data_parallel_rank -dpn data_parallel_start_rank -dpr data_parallel_size_local -dpl data_parallel_address -dpa
        data_parallel_rpc_port -dpp data_parallel_backend -dpb data_parallel_hybrid_lb -dph
        data_parallel_external_lb -dpe data_parallel_multi_port_external_lb -dpm
        data_parallel_supervisor_port dp_supervisor_* dp_sync_interval""",
    "use --min-replicas and --max-replicas": "enable_elastic_ep elastic_ep_max_dp_size",
    "use --ulysses-degree or --ring-degree": """
        decode_context_parallel_size -dcp dcp_* prefill_context_parallel_size -pcp cp_kv_cache_interleave_size
        enable_hc_sp""",
    "--enable-expert-parallel deals the experts out evenly, and has nothing to tune": """
        all2all_backend enable_eplb eplb_config expert_placement_strategy enable_ep_weight_filter enable_dbo dbo_*
        ubatch_size moe_backend enable_return_routed_experts""",
    "start the server under numactl": "numa_bind numa_bind_nodes numa_bind_cpus",
    "use --watchdog-timeout": "omni_heartbeat_timeout distributed_timeout_seconds cpu_distributed_timeout_seconds",
    "failed workers are always restarted; --watchdog-timeout and --snapshot-interval tune that": """
        fault_tolerance_config""",
    "workers and their messages cannot be replaced or tuned; a package can add a family through impasto.extend": """
        worker_cls worker_extension_cls io_processor_plugin model_class_overrides additional_config
        enable_shm_tensor_arena disable_nccl_for_dp_synchronization""",
    # Memory and speed.
    "use --enable-layerwise-offload": """
        enable_distributed_layerwise_offload dlo_* host_weight_runtime_* offload_group_size offload_num_in_group
        offload_prefetch_step offload_params""",
    "use --enable-cpu-offload or --enable-layerwise-offload": "offload_backend cpu_offload_gb cpu_offload_params",
    "--enable-sleep-mode moves all weights to the host's memory, and has nothing to tune": """
        sleep_mode_offload_cudagraph sleep_preserve_parameter_names enable_cumem_allocator enable_nccl_comm_suspend""",
    "--diffusion-attention-backend chooses the kernel": """
        diffusion_attention_config -dac fa_deterministic fastvideo_vsa_topk diffusion_kv_cache_* attention_backend
        attention_config -ac""",
    "use --quantization fp8": "force_cutlass_fp8",
    "--quantization takes int8 or fp8, and chooses their kernels": "allow_deprecated_quantization linear_backend",
    "blocks are compiled, and captured in CUDA graphs where that pays; --enforce-eager turns both off": """
        compilation_config -cc optimization_level -O -O0 -O1 -O2 -O3 cudagraph_capture_sizes max_cudagraph_capture_size
        max_seq_len_to_capture kernel_config ir_op_priority enable_flashinfer_autotune""",
    "`impasto plan --goal` chooses a layout for latency or for throughput": "performance_mode",
    "use --max-num-seqs": "max_num_active_seqs",
    "use --max-num-batched-tokens": "max_num_scheduled_tokens",
    "use --max-queued-requests or --max-queued-bytes": "max_num_queued_tokens",
    "use --scheduling-policy": "scheduler_cls",
    "the embeddings of whole prompts are kept, unless --no-enable-prompt-embed-cache is given": """
        enable_prefix_caching prefix_caching_hash_algo prefix_cache_retention_interval prefix_match_unit""",
    "it tunes a language model's KV cache or its prefill; --gpu-memory-utilization bounds a batch here": """
        block_size kv_cache_* num_gpu_blocks_override kv_sharing_fast_prefill swa_bounded_replay kv_offloading_*
        swap_space kv_transfer_config kv_events_config disable_hybrid_kv_cache_manager watermark
        enable_chunked_prefill long_prefill_token_threshold long_prefill_token_threshold_adaptive
        scheduler_reserve_full_isl prefill_schedule_interval""",
    # The model.
    "the checkpoint's own configs say what is loaded": """
        task runner convert custom_pipeline_args diffusers_load_kwargs auxiliary_text_encoder config_format
        tokenizer_mode skip_tokenizer_init language_model_only ignore_patterns model_loader_extra_config
        pt_load_map_location""",
    "a request names its task; to load only the transformer for some, leave out the other, as with"
    " --component-paths.transformer_ref none": "task_type",
    "use --diffusion-load-format diffusers for the stock pipeline": "model_impl",
    "use --component-paths.tokenizer": "tokenizer",
    "use --component-paths.NAME with a folder that holds the other config": "hf_config_path hf_overrides",
    "use --revision, which holds for the whole checkpoint": "tokenizer_revision",
    "no remote code runs": "code_revision",
    "use --num-weight-load-threads": "safetensors_* max_parallel_loading_workers",
    "weights are fixed at the start; a request may name a LoRA in --lora-dir": "weight_transfer_config",
    "an adapter runs in the model's dtype and layout, on the layers that its file names": """
        lora_dtype lora_target_modules fully_sharded_loras specialize_active_lora enable_tower_connector_lora
        enable_mixed_moe_lora_format enable_moe_shared_loras max_lora_cls_labels""",
    "use --lora-path": "default_mm_loras",
    # Requests.
    "use --default-sampling-params": "generation_config override_generation_config diffusion_config -dc",
    "use --default-sampling-params.max_sequence_length, or --max-prompt-length for characters": "max_model_len",
    "use --max-input-images": "limit_mm_per_prompt",
    "requests bring text and pictures, never embeddings": "enable_prompt_embeds enable_mm_embeds",
    "use --encoder-devices": "mm_encoder_only ec_transfer_config ec_manager_config",
    "use --text-encoder-tp-size": "mm_encoder_tp_mode",
    "it tunes how a language model reads pictures; each family here scales its inputs as its pipeline does": """
        mm_* media_io_kwargs interleave_mm_strings skip_mm_profiling video_pruning_rate video_pruning_method
        disable_chunked_mm_input trust_request_mm_kwargs""",
    "a message's text is the prompt, and the checkpoint's own template is used": """
        chat_template chat_template_content_format trust_request_chat_template default_chat_template_kwargs
        renderer_num_workers""",
    "it is about the text that a language model writes, and answers here hold pictures": """
        response_role return_tokens_as_token_ids tokens_only enable_auto_tool_choice tool_call_parser
        exclude_tools_when_tool_choice_none tool_parser_plugin tool_strict_level tool_server reasoning_parser
        reasoning_parser_plugin reasoning_config structured_outputs_config max_logprobs logprobs_mode
        logits_processors return_sampling_mask use_fp64_gumbel enable_trace_replay enable_batch_sharded_sampling
        speculative_config -sc spec_method spec_model spec_tokens watermark_config stream_interval aux_output_config
        enable_prompt_tokens_details enable_force_include_usage enable_tokenizer_info_endpoint fingerprint_mode
        fingerprint_value cohere_is_reasoning_model cohere_format anthropic_disabled_thinking_effort enable_scale_out
        enable_log_outputs enable_log_deltas per_request_spec_decode_metrics""",
    "it is for a kind of language model, and only diffusion models are served": """
        mamba_* enable_mamba_* replayssm_buffer_len use_replayssm gdn_prefill_backend kda_prefill_backend
        kda_decode_backend engram_config sparse_indexer_topk_backend disable_sliding_window disable_cascade_attn
        pooler_config enable_flash_late_interaction enable_ar_profiler""",
    "it is for speech or robots, and only pictures and video are served": """
        forced_aligner forced_aligner_config forced_aligner_device tts_max_instructions_length
        robot_openpi_idle_timeout""",
    "ask for stream in the request": "diffusion_streaming_output",
    "videos are MP4 files, kept in --video-store": "video_output_transport",
    # The server.
    "the server speaks HTTP over TCP; use --host and --port": "uds grpc grpc_port",
    "restart the server to load a new certificate; SIGTERM drains it first": "enable_ssl_refresh",
    "the limit on a request's head is fixed; --max-body-size bounds its body": "h11_*",
    "a quiet stream always gets a comment every 15 s": "sse_keep_alive_interval",
    "use --log-level, --log-format and --log-file": "logging_config log_config_file",
    "use --log-level warning; a request's line never holds its prompt": "disable_log_requests",
    "read /metrics, whose series are fixed; /health/ready has the queue's length": """
        show_hidden_metrics_for_version custom_histogram_buckets cudagraph_metrics enable_mfu_metrics
        enable_server_load_tracking enable_orch_monitor enable_logging_iteration_details jit_monitor_*""",
    "use --otlp-traces-endpoint, whose spans cover every phase": "collect_detailed_traces",
    "use --profiler-config": "enable_layerwise_nvtx_tracing ray_workers_use_nsight",
    "vLLM's environment variables are not checked, and few are read": "fail_on_environ_validation",
}
_BY_NAME = {name: advice for advice, names in _ADVICE.items() for name in names.split()}
SIZES_THAT_ZERO_TURNS_OFF = ("cpu_offload_gb", "swap_space", "offload_group_size")


def _spelt(flag: str) -> str:
    """As the table has it: a short flag with its dash, and a long one as a key."""
    name = flag.partition(".")[0].removeprefix("--")
    return name if name.startswith("-") else name.replace("-", "_")


def advice_for(name: str) -> str | None:
    """What to do in place of a refused setting, in any spelling. None if neither vLLM nor vLLM-Omni has it."""
    name = _spelt(name)
    families = (advice for each, advice in _BY_NAME.items() if each.endswith("*") and name.startswith(each[:-1]))
    return _BY_NAME.get(name) or next(families, None)


def turns_off(flag: str, value: object = None) -> bool:
    """Whether it only says no to something that is refused, as `--no-enable-prefix-caching` does."""
    name = _spelt(flag)
    if name.startswith("no_") and advice_for(name.removeprefix("no_")):
        return str(value).lower() in ("none", "true")
    if name in SIZES_THAT_ZERO_TURNS_OFF:
        return str(value) in ("0", "0.0")
    return bool(advice_for(name)) and str(value).lower() == "false"
