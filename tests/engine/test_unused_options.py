"""Names and globs in options that never match."""

import pytest
import torch

from asynclog import AsyncLogger, AsyncLogWarning
from asynclog.sinks import Memory


def log_rows(logger):
    with logger.epoch(0) as epoch:
        for step in epoch.track(range(2), quiet=True, only=["acc*", "tokens", "acuracy"]):
            logger.log({"train/rows": 2, "accuracy": 0.5}, step)
            logger.count("tokens", 1)


def test_each_name_or_glob_that_never_matched_gets_one_warning():
    reduce = {"rows": "sum", "val/*": "max", "acc*": "max", "time/*": "max", "tokens": "max"}
    sink = Memory(only=["accuracy", "los"])
    with pytest.warns(AsyncLogWarning) as caught:  # noqa: SIM117
        with AsyncLogger(sink, reduce=reduce, totals={"tokens": 1, "tokns": 5}) as logger:
            log_rows(logger)
    logger.close()
    assert sorted(str(each.message).removeprefix("asynclog: ") for each in caught) == [
        "'acuracy' in track's only matches no name that was logged: did you mean 'accuracy'?",
        "'los' in Memory's only matches no name that was logged",
        "'rows' in reduce matches no name that was logged: did you mean 'train/rows'?",
        "'tokens' in reduce matches no name that was logged",
        "'tokns' in totals matches no counter that was counted: did you mean 'tokens'?",
        "'val/*' in reduce matches no name that was logged",
    ]


def test_a_run_that_fails_or_logs_nothing_gets_no_such_warning(recwarn):
    AsyncLogger(None, reduce={"rows": "sum"}).close()
    with pytest.raises(KeyError), AsyncLogger(None, reduce={"rows": "sum"}) as logger:
        log_rows(logger)
        raise KeyError
    assert not [each for each in recwarn if each.category is AsyncLogWarning]


def test_a_sinks_only_may_name_media_summaries_and_layers():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    sink = Memory(only=["sample", "epoch/*", "grad_norm/bias", "heatmap/*"])
    with AsyncLogger(sink) as logger, logger.epoch(0):
        logger.watch(model, optimizer)
        logger.log(loss := model(torch.ones(1)), 0)
        loss.backward()
        optimizer.step()
        logger.text("sample", "text")
    assert sink.history.keys() == {"epoch/loss", "grad_norm/bias"}
