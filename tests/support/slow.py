"""The slow tests that `make test` only samples. `make test-long` and plain pytest run every case."""

# By file and test: `--short` runs one case in so many, or none for 0. Cases for a GPU always run.
ONE_IN = {
    "test_bad_programs.py": {"test_any_program_gives_a_result_or_an_error": 3},
    "test_batched.py": {
        "test_every_operation": 4,
        "test_every_operation_on_the_host": 0,
        "test_random_programs": 0,
        "test_random_programs_on_the_host": 0,
        "test_a_model_with_lengths": 4,
        "test_a_model_that_streamed_still_does": 4,
        "test_cells": 3,
    },
    "test_cells.py": {"test_dump_compiles_back": 3},
    "test_derived.py": {"test_random_programs_with_some_inputs_and_dimensions_fixed": 0},
    "test_dynamic_sizes.py": {
        "test_a_size_in_f32_is_refused_where_it_has_too_many_digits": 0,
        "test_arithmetic_in_plain_numbers_stays_symbolic": 0,
        "test_one_program_serves_both_sides_of_a_branch": 3,
    },
    "test_from_torch.py": {"test_a_twin_becomes_the_kernels_of_its_program": 5},
    "test_imported_spectra.py": {
        "test_agrees_with_pytorch": 5,
        "test_frames_stream_and_take_lengths": 3,
        "test_frames_stream_from_an_exported_file": 0,
    },
    "test_indexing.py": {"test_a_team_of_threads_shares_a_row_on_the_host": 3, "test_rows_of_any_length": 3},
    "test_inspecting.py": {
        "test_a_random_program_compiles_back_after_every_pass": 3,
        "test_an_example_compiles_back_to_itself_and_its_results": 3,
        "test_dumps_and_pictures_are_the_same_in_every_process": 0,
    },
    "test_lengths.py": {"test_dumps_compile_back": 3, "test_generated_kernels_keep_rows_apart_on_the_host": 4},
    "test_module_values.py": {"test_narrow_integers_wrap_around_as_in_pytorch": 3},
    "test_onnx.py": {
        "test_pretrained_models": 5,
        "test_random_nodes_agree_with_onnx_runtime": 3,
    },
    "test_grouped.py": {
        "test_a_stack_of_weights_is_a_grouped_linear_layer": 3,
        "test_a_stream_reads_its_delay_buffer_in_place": 2,
        "test_depthwise": 3,
        "test_random_attributes": 3,
    },
    "test_onnx_branches.py": {"test_only_the_branch_that_is_taken_rejects_a_call": 2},
    "test_onnx_loops.py": {"test_loops_from_torchscript": 2, "test_packed_sequences": 2},
    "test_onnx_quantised.py": {"test_a_quantised_model_is_within_a_step": 3},
    "test_onnx_indexing.py": {"test_random_nodes_agree_with_onnx_runtime": 4},
    "test_onnx_node_cases.py": {"test_each_case_is_right_or_is_refused": 0},
    "test_operations.py": {"test_dump_compiles_back": 3, "test_generated_kernel_agrees_with_pytorch_on_the_host": 3},
    "test_packed_modules.py": {
        "test_a_branch_on_the_length_of_an_unpacked_batch": 0,
        "test_packed_sequences_equal_pytorchs_at_any_lengths": 3,
    },
    "test_parity.py": {
        "test_a_chain_of_snippets": 7,
        "test_a_snippet": 97,
        "test_assigning_to_a_slice_takes_no_scatter_and_streams": 4,
        "test_what_is_causal_streams": 5,
    },
    "test_passes.py": {"test_random_chains_on_the_host": 3},
    "test_random_programs.py": {
        "test_generated_cuda_on_the_host": 0,
        "test_the_ir_before_and_after_the_passes_and_its_dump": 2,
    },
    "test_resident.py": {"test_every_cell": 3, "test_every_cell_by_warpgroups": 3, "test_stacked_layers_overlap": 3},
    "test_rows.py": {"test_teams_share_rows_on_the_host": 5},
    "test_shipping.py": {"test_no_result_is_lost_when_a_worker_is_killed": 0},
    "test_spectra.py": {"test_the_kernel_is_right_on_the_host": 2},
    "test_streams.py": {
        "test_any_resizing_streams_or_is_refused": 0,
        "test_generated_kernels_stream_on_the_host": 4,
        "test_the_pieces_equal_the_whole": 3,
    },
    "test_tiled.py": {"test_networks": 3, "test_random_attributes": 3, "test_tiles_of_padding_are_skipped": 3},
    "test_torchscript.py": {"test_a_network_keeps_its_layers_and_names": 3},
    "test_with_lengths.py": {
        "test_any_operation_along_any_dimension_is_right_or_refused": 0,
        "test_any_resizing_is_right_or_refused": 0,
        "test_random_networks": 4,
    },
    "test_workloads.py": {"test_matches_its_twin": 5, "test_the_live_example_finds_the_same_speech": 2},
}
