"""`make nfs`: run guest.py in a virtual machine that has Linux's own NFS server and client.

The guest has no network card. It sees this machine's files read-only, so it needs no image of its own.
It is emulated, which works anywhere. ACCEL=kvm is much faster on a machine that is not itself virtual.
On Debian, as root: apt-get install qemu-system-x86 linux-image-amd64 nfs-kernel-server busybox-static cpio
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
BOOT_MODULES = ["virtio_pci", "9pnet_virtio", "9p"]
ESCAPES = re.compile(r"\x1b(c|\[[0-9;?]*[a-zA-Z])")
PASSED = "All NFS checks passed."
INIT = """#!/busybox sh
for module in /modules/*; do /busybox insmod $module; done
/busybox mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
for place in proc:proc sysfs:sys devtmpfs:dev tmpfs:run tmpfs:mnt tmpfs:var/lib/nfs; do
    /busybox mount -t ${{place%:*}} none /host/${{place#*:}}
done
/busybox mkdir /host/dev/shm && /busybox mount -t tmpfs none /host/dev/shm
/busybox chroot /host /usr/bin/env PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/mnt TMPDIR=/mnt {command}
/busybox poweroff -f
"""


def make_initrd(folder, release):
    """Return a first filesystem that mounts the host's, and runs guest.py in it."""
    for name in ("modules", "host"):
        (folder / name).mkdir()
    steps = subprocess.check_output(
        ["modprobe", "-S", release, "--show-depends", "-a", *BOOT_MODULES], text=True
    )
    modules = dict.fromkeys(line.split()[1] for line in steps.splitlines() if line.startswith("insmod"))
    for number, module in enumerate(modules):
        shutil.copy(module, folder / f"modules/{number:02}-{Path(module).name}")
    shutil.copy(shutil.which("busybox"), folder)
    command = shlex.join(
        [f"PYTHONPATH={HERE.parents[1]}", sys.executable, "-B", "-u", str(HERE / "guest.py")]
    )
    (folder / "init").write_text(INIT.format(command=command))
    (folder / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(folder)) for path in sorted(folder.rglob("*")))
    archive = subprocess.check_output(
        ["cpio", "--quiet", "-o", "-H", "newc"], input=names.encode(), cwd=folder
    )
    (folder / "initrd").write_bytes(archive)
    return folder / "initrd"


def main():
    kernel = max(Path("/boot").glob("vmlinuz-*"), default=None)
    if not kernel or not all(map(shutil.which, ["qemu-system-x86_64", "busybox", "cpio", "rpc.nfsd"])):
        sys.exit(__doc__.splitlines()[-1])
    with tempfile.TemporaryDirectory() as folder:
        initrd = make_initrd(Path(folder), kernel.name.removeprefix("vmlinuz-"))
        machine = ["qemu-system-x86_64", "-accel", os.environ.get("ACCEL", "tcg")]
        machine += ["-cpu", "max", "-smp", "2", "-m", "4G", "-nic", "none", "-nographic", "-no-reboot"]
        machine += ["-kernel", kernel, "-initrd", initrd, "-append", "console=ttyS0 quiet panic=-1"]
        machine += [
            "-virtfs",
            "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
        ]
        passed = False
        with subprocess.Popen(machine, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as guest:
            for raw in guest.stdout:
                line = raw.decode(errors="replace").rstrip()
                passed |= line == PASSED
                print(ESCAPES.sub("", line), flush=True)  # The firmware would reset the terminal.
    sys.exit(not passed)


if __name__ == "__main__":
    main()
