"""A forked child frees none of the device's objects, which would abort it."""

import pytest

from support.waiting import run_script

ON_THE_FAKE_DEVICE = """
import gc, os, sys, weakref
os.register_at_fork(after_in_child=lambda: [[] for _ in range(10_000)])  # it runs before ours
import pytest, torch
from asynclog import AsyncLogger, to_host
from asynclog.device import downloads, forks
from support.device import FakeDevice, FakeEvent

def abort_in_a_child(self, parent=os.getpid(), getpid=os.getpid, exit=os._exit):
    if getpid() != parent:
        exit(6)

FakeEvent.__del__ = abort_in_a_child
device = FakeDevice(pytest.MonkeyPatch())
device.resume()
forks._is_device_in_use = lambda: True

def fail_with_an_event():
    event = FakeEvent(device)
    raise KeyError

logger = AsyncLogger(None)
with logger.epoch(0), logger.timer("t"):
    logger.log(torch.ones(()), 0), logger.count("n"), to_host(torch.ones(()))
logger.flush()
if sys.argv[1] == "open":
    try:
        fail_with_an_event()
    except KeyError as error:
        logger._pipeline.diagnostics.raise_later(error)
else:
    logger.close()
if sys.argv[1] == "dropped":
    logger = None
gc.collect()
downloads._spare_slots["a pool"].append(FakeEvent(device))
users = [FakeEvent(device)]
users.append(users)
del users
if not (child := os.fork()):
    assert gc.isenabled()
    logger and logger.flush()
    del logger
    gc.collect()
    own = {"cycle": (tensor := torch.ones(1))}
    own["self"], tensor = own, weakref.ref(tensor)
    del own
    gc.collect()
    assert tensor() is None
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
assert gc.isenabled() and not gc.get_freeze_count()
gc.disable()
if not (child := os.fork()):
    os._exit(gc.isenabled())
assert os.waitpid(child, 0)[1] == 0 and not gc.isenabled()
"""


@pytest.mark.slow
@pytest.mark.parametrize("state", ["open", "closed", "dropped"])
def test_on_the_fake_device(state):
    assert "Traceback" not in run_script(ON_THE_FAKE_DEVICE, state)[1]


ON_A_GPU = """
import gc, sys, torch
from asynclog import AsyncLogger, to_host

class Collects(torch.utils.data.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        if kept:
            kept[0].count("rows"), kept[0].flush()
        gc.collect()
        return index

def train(logger):
    model = torch.nn.Linear(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    logger.watch(model, optimizer)
    with logger.epoch(0) as epoch:
        for step in epoch.track(range(5), quiet=True):
            with logger.timer("t", step):
                (loss := model(torch.ones(4, device="cuda")).sum()).backward()
                optimizer.step()
            logger.log(loss, step)
            logger.histogram("h", model.weight, step)
            logger.image("i", model.weight.detach().abs().clamp(0, 1), step)

def plain(**options):
    with AsyncLogger("run", **options) as logger:
        train(logger)

def events():
    plain(transfer="events")

def still_open():
    kept.append(AsyncLogger("run"))
    train(kept[0])

def dropped():
    train(AsyncLogger("run"))

def recorded(use):
    with torch.cuda.stream(torch.cuda.Stream()):
        cycle = [torch.ones(2**16, device="cuda")]
    torch.cuda.synchronize()
    torch.cuda._sleep(10**8)  # or the value may have arrived, and the tensor needs no protection
    use(cycle[0][0])
    cycle.append(cycle)

def logged():
    with AsyncLogger("run") as logger:
        recorded(logger.log)

def downloaded():
    recorded(lambda tensor: to_host(tensor).item())

def lightning():
    import lightning as L
    from asynclog.integrations.lightning import AsyncLogCallback
    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(4, 4)
        def training_step(self, x):
            self.log("loss", loss := self.net(x).sum(), prog_bar=True)
            return loss
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
    options = {"max_epochs": 1, "devices": 1, "enable_checkpointing": False}
    loader = torch.utils.data.DataLoader(torch.ones(64, 4), 4, pin_memory=True)
    L.Trainer(callbacks=[AsyncLogCallback()], **options).fit(Module(), loader)

kept = []
gc.disable()
globals()[sys.argv[1]]()
loader = torch.utils.data.DataLoader(Collects(), num_workers=1, multiprocessing_context="fork")
assert [int(x) for x in loader] == [0, 1, 2, 3]
assert not kept or kept[0].total("rows") == 4
"""


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize(
    "way", ["plain", "events", "still_open", "dropped", "logged", "downloaded", "lightning"]
)
def test_data_loader_workers_after_a_run_on_a_gpu(way):
    if way == "lightning":
        pytest.importorskip("lightning")
    assert "initialization error" not in run_script(ON_A_GPU, way)[1]
