"""What FBGEMM's split module tells a stats reporter and an input multiplexer."""

import itertools

from torch import Tensor

from fbgemm_jit.compat.training.monitoring import (
    TBEInfo,
    TBEInputInfo,
    TBEInputMultiplexerConfig,
    TBEStatsReporterConfig,
)
from fbgemm_jit.compat.training.placement import PlacedTables

_REPORTED = (
    ["weights_dev", "weights_host", "weights_uvm"],
    [f"momentum{number}_{place}" for number in (1, 2) for place in ("dev", "host", "uvm")],
    ["lxu_cache_weights"],
    [
        "cache_index_table_map",
        "lxu_cache_state",
        "lxu_state",
        "lxu_cache_locking_counter",
        "entries",
    ],
)


class Reports(PlacedTables):
    use_cpu: bool

    def _make_reports(
        self,
        table_names: list[str] | None,
        stats: TBEStatsReporterConfig | None,
        inputs: TBEInputMultiplexerConfig | None,
        shards: list[tuple[int, int, int, int]] | None,
    ) -> None:
        self.step = self.detailed_mem_breakdown_report_count = 0
        self.max_detailed_mem_breakdown_reports = 10
        self.table_names = table_names
        self.logging_table_name = self.get_table_name_for_logging(table_names)
        self.stats_reporter = stats.create_reporter() if stats else None
        self.tbe_input_multiplexer = None
        if inputs is not None:
            rows, dims = zip(*self._shapes, strict=True)
            whole = shards or [(*shape, 0, 0) for shape in self._shapes]
            heights, widths, first_rows, first_columns = map(list, zip(*whole, strict=True))
            self.tbe_input_multiplexer = inputs.create_tbe_input_multiplexer(
                tbe_info=TBEInfo(
                    table_names=table_names or [f"table-{table}" for table in range(len(rows))],
                    table_heights=list(rows),
                    tbe_uuid=self.uuid,
                    feature_table_map=self.feature_table_map,
                    table_dims=list(dims),
                    full_table_heights=heights,
                    full_table_dims=widths,
                    row_offset=first_rows,
                    col_offset=first_columns,
                )
            )

    @staticmethod
    def get_table_name_for_logging(table_names: list[str] | None) -> str:
        names = ["<Unknown>"] if table_names is None else sorted(set(table_names))
        return names[0] if len(names) == 1 else f"<{len(names)} tables>: {names}"

    def _report(
        self, indices: Tensor, offsets: Tensor, sizes: list[list[int]] | None, output: Tensor
    ) -> None:
        reporter, multiplexer = self.stats_reporter, self.tbe_input_multiplexer
        if multiplexer is not None and multiplexer.should_run(self.step):
            multiplexer.run(tbe_input_info=TBEInputInfo(indices, offsets, sizes))
        if reporter is None or not reporter.should_report(self.step):
            return
        amounts = {
            "fwd_input_size": indices.nbytes,
            "fwd_input_count": indices.numel(),
            **self._memory_use(),
            "fwd_output_size": output.nbytes,
            "fwd_output_count": output.numel(),
        }
        self._report_amounts(amounts)

    def _report_amounts(self, amounts: dict[str, int]) -> None:
        assert self.stats_reporter is not None
        for event, amount in amounts.items():
            self.stats_reporter.report_data_amount(
                iteration_step=self.step,
                event_name=f"tbe.{event}",
                data_bytes=amount,
                embedding_id=self.logging_table_name,
                tbe_id=self.uuid,
            )

    def _memory_use(self) -> dict[str, int]:
        """The host's memory is reported as "uvm"."""
        tensors = dict(itertools.chain(self.named_parameters(), self.named_buffers()))
        in_host = tensors if self.use_cpu else () if self._enforce_hbm else self._uvm_names
        sizes: dict[str, dict[str, int]] = {"hbm": {}, "uvm": {}}
        for name, tensor in tensors.items():
            sizes["uvm" if name in in_host else "hbm"][name] = tensor.nbytes
        if self._cache is not None:
            sizes["hbm"]["entries"] = self._cache.entries.nbytes
        amounts = {f"total_{place}_usage": sum(held.values()) for place, held in sizes.items()}
        if self.detailed_mem_breakdown_report_count >= self.max_detailed_mem_breakdown_reports:
            return amounts
        self.detailed_mem_breakdown_report_count += 1
        for place, held in sizes.items():
            rows, states, slots, bookkeeping = (
                sum(held.get(name, 0) for name in names) for names in _REPORTED
            )
            static = rows + states + slots + bookkeeping
            parts = {
                "embeddings": rows,
                "optimizer_states": states,
                "cache": slots + bookkeeping,
                "cache_weights": slots,
                "cache_aux": bookkeeping,
                "total_static_sparse": static,
                "ephemeral": sum(held.values()) - static,
            }
            amounts |= {f"{place}.{part}": amount for part, amount in parts.items()}
        return amounts
