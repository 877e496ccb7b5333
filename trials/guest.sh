#!/bin/bash
# Runs one part of the container trials in the throw-away guest, and leaves its captures in the current folder.
# Usage: guest.sh RUNTIMES RUNS PART, where RUNTIMES is the folder into which they were unpacked.
grep -q '^host ' /proc/mounts || { echo "This starts container runtimes: run scripts/container-trials." && exit 1; }
runtimes=$1 runs=$2 here=$PWD work=/var/tmp/work
export PATH=/var/tmp/bin:/usr/sbin:/usr/bin:$runtimes/kubernetes/bin HOME=/var/tmp/home MEMATTACH_MAX_WAIT=3s
mkdir -p /var/tmp/bin $HOME $work
chmod 777 $work
cp memattach /var/tmp/bin
mount -t overlay -o "lowerdir=$runtimes/debian/usr:/usr" usr /usr
mkdir /var/tmp/etc /var/tmp/etc-work
mount -t overlay -o "lowerdir=$runtimes/debian/etc:/etc,upperdir=/var/tmp/etc,workdir=/var/tmp/etc-work" etc /etc
for folder in /run /var/lib /var/log /opt; do mount -t tmpfs state $folder; done
mkdir /dev/pts && mount -t devpts devpts /dev/pts
ln -s /proc/self/fd /dev/fd
busybox ip link set lo up

await() { until "$@" >/dev/null 2>&1; do sleep 0.5; done; }
await_file() { await test -e "$work/$1" && rm "$work/$1"; }
# Waits until memattach has said this so many times.
await_said() { await awk "/^$1/ { n++ } END { exit n < ${2:-1} }" $work/said; }
keep() { cp -r "$work/$1" "$here/$1"; }

# Usage: record NAME COMMAND... Records the job's leak by a command that writes into the folder NAME.
record() {
    await_file ready
    : >$work/said
    "${@:2}" >"$here/$1.txt" 2>$work/said &
    await_said Recording
    touch $work/go
    wait $!
    cat $work/said >>"$here/$1.txt"
    keep "$1"
    rm -f $work/grown
}

start_docker() {
    dockerd --bridge=none --iptables=false --ip-forward=false --storage-driver=overlay2 >"$here/dockerd.log" 2>&1 &
    await docker info
    docker import image.tar job >/dev/null
    mkdir /var/tmp/context && cp memattach /var/tmp/context
    docker build --quiet --network none --build-arg BASE=job -t memattach -f Dockerfile /var/tmp/context >/dev/null
}
in_docker=(--network none --memory 200m --shm-size 1g --ulimit nofile=8192 -v "$work:/work")

part_docker() {
    start_docker
    docker run -d --name app "${in_docker[@]}" job python3 /job.py leak
    record host memattach --container app -d 12 -o $work/host
    docker rm -f app
    docker run -d --name app "${in_docker[@]}" memattach run -o /work/entry -- python3 /job.py leak
    await_file ready && touch $work/go && await_file grown && touch $work/stop
    docker wait app && keep entry && rm $work/stop
    memattach --container app 2>"$here/stopped.txt"
    memattach --container absent 2>"$here/unknown.txt"
    docker rm app
    docker run -d --name app "${in_docker[@]}" --entrypoint python3 memattach /job.py leak
    record exec docker exec app memattach 1 -d 12 -o /work/exec
    docker restart -t 0 app
    record debug docker run --rm --pid container:app --cap-add SYS_PTRACE --network none -v $work:/work \
        memattach 1 -d 12 -o /work/debug
    docker rm -f app
    for habit in tmpfs cache kernel; do
        id=$(docker run -d --name app "${in_docker[@]}" -v /usr/lib/chromium/chromium:/large:ro job python3 /job.py $habit)
        await_file ready && touch $work/go && await_file grown
        memattach inspect --container "${id:0:12}" -o "$here/$habit" >"$here/$habit.txt"
        cat "/sys/fs/cgroup/docker/$id/memory.current" >"$here/$habit/memory.current"
        docker rm -f app
    done
}

# One watch follows a container through many lives.
part_kills() {
    start_docker
    docker run -d --name app --restart always "${in_docker[@]}" job python3 /job.py exhaust
    await test -e $work/ready
    memattach watch --container app -o "$here/oom" >"$here/oom.txt" 2>$work/said &
    for life in $(seq "$runs"); do await_file ready && await_said Watching "$life" && touch $work/go; done
    await_file ready && await_said Watching $((runs + 1))
    kill $! && wait $!
    cat $work/said >>"$here/oom.txt"
    docker rm -f app

    docker run -d --name app "${in_docker[@]}" job python3 /job.py leak
    await test -e $work/ready
    : >$work/said
    memattach watch --container app -o "$here/kill" >"$here/kill.txt" 2>$work/said &
    for life in $(seq "$runs"); do
        await_file ready && await_said Watching "$life"
        docker kill app && docker start app
    done
    await_said Watching $((runs + 1))
    kill $! && wait $!
}

part_podman() {
    mkdir -p /var/tmp/user /run/user && chown nobody /var/tmp/user /run/user
    cp image.tar /var/tmp
    cd /var/tmp || exit
    as_user=(setpriv --reuid nobody --regid nogroup --clear-groups env HOME=/var/tmp/user XDG_RUNTIME_DIR=/run/user)
    mkdir -p /etc/containers
    printf '[storage]\ndriver = "vfs"\n[storage.options.vfs]\nignore_chown_errors = "true"\n' >/etc/containers/storage.conf
    printf '[engine]\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\nruntime = "runc"\n' >/etc/containers/containers.conf
    "${as_user[@]}" podman import image.tar job
    "${as_user[@]}" podman run -d --name app --network none -v $work:/work job python3 /job.py leak
    record rootless "${as_user[@]}" memattach --container app -d 12 -o $work/rootless
}

start_containerd() {
    printf 'version = 2\n[plugins."io.containerd.grpc.v1.cri"]\nsandbox_image = "localhost/pause:trial"\n' >/var/tmp/containerd.toml
    containerd --config /var/tmp/containerd.toml >"$here/containerd.log" 2>&1 &
    await ctr version
    for image in *.image.tar; do ctr -n k8s.io images import "$image"; done
}

part_kubelet() {
    start_containerd
    ctr -n k8s.io run -d --mount type=bind,src=$work,dst=/work,options=rbind localhost/job:trial plain python3 /job.py leak
    record containerd memattach --container plain -d 12 -o $work/containerd
    ctr -n k8s.io tasks kill -s KILL plain
    mkdir /var/tmp/pods && cp sidecar.yaml /var/tmp/pods
    kubelet --config kubelet.yaml --hostname-override guest >"$here/kubelet.log" 2>&1 &
    await_file ready
    await grep -rq Watching /var/log/pods
    touch $work/go
    await grep -rq Report: /var/log/pods
    await_file ready
    cp -r /var/lib/kubelet/pods/*/volumes/*/captures "$here/pod"
    cat /var/log/pods/*/memattach/* >"$here/pod.txt"
    memattach inspect --container app -o "$here/by-name" >"$here/by-name.txt"
}

part_coredumpctl() {
    cat /proc/sys/kernel/random/uuid | tr -d - >/etc/machine-id
    /usr/lib/systemd/systemd-journald &
    await test -S /run/systemd/journal/socket
    systemd-socket-activate --seqpacket --accept -l /run/systemd/coredump /usr/lib/systemd/systemd-coredump &
    await test -S /run/systemd/coredump
    # The kernel starts its helper below the guest's first root, which ours is mounted over.
    echo '|/bin/chroot /.. /usr/lib/systemd/systemd-coredump %P %u %g %s %t %c %h' >/proc/sys/kernel/core_pattern
    (ulimit -c unlimited && python3 -c 'import os; kept = [b"x" * (1 << 20) for _ in range(30)]; os.abort()')
    await coredumpctl info
    coredumpctl dump | memattach core - -o "$here/core" >"$here/core.txt"
}

"part_$3"
