import { release } from 'node:os';
import { GUEST_MAC, TAP_NAME } from '../../../shared/protocols/guest/addresses.ts';
import { MIB } from '../../../shared/units.ts';
import { cpuModel } from '../../system/cpu.ts';
import { run } from '../../system/run.ts';
import { type Backend, KERNEL_ARGUMENTS, type Monitor } from '../backend.ts';
import type { BootSpec, RestoreSpec, VmSpec } from '../driver.ts';
import type { Jail } from '../jail.ts';
import type { VmRecord } from '../jail-record.ts';
import { callApi } from './api.ts';
import type { FirecrackerBinaries } from './binaries.ts';
import { CHROOT, launchWithJailer } from './jailer.ts';
import { DISK_ID, FirecrackerMonitor } from './monitor.ts';

const PROCESS_MIB = 128;

export async function firecrackerBackend(binaries: FirecrackerBinaries): Promise<Backend> {
  const [version, snapshotVersion, jailerVersion] = await Promise.all([
    askVersion(binaries.firecracker, '--version'),
    askVersion(binaries.firecracker, '--snapshot-version'),
    askVersion(binaries.jailer, '--version'),
  ]);
  if (version !== jailerVersion) {
    throw new Error(`Firecracker is ${version} but its jailer is ${jailerVersion}. Take both from one release.`);
  }
  // KVM's own state is in the snapshot, and Firecracker makes no promise across host kernel series.
  const hostKernel = release().split('.').slice(0, 2).join('.');
  return {
    name: 'firecracker',
    description: `Firecracker ${version} on KVM`,
    compatibilityKey: `firecracker-snapshot-${snapshotVersion}/linux-${hostKernel}/${cpuModel()}`,
    overheadBytes: PROCESS_MIB * MIB,
    boot: (jail, spec) => boot(binaries, jail, spec),
    restore: (jail, spec) => restore(binaries, jail, spec),
  };
}

async function askVersion(binary: string, flag: string): Promise<string> {
  const version = /\bv(\d+\.\d+\.\d+\S*)/.exec(await run(binary, [flag]))?.[1];
  if (!version) throw new Error(`${binary} ${flag} gave no version. Is it from a Firecracker release?`);
  return version;
}

async function boot(binaries: FirecrackerBinaries, jail: Jail, spec: BootSpec): Promise<Monitor> {
  const files = { disk: spec.diskPath, tools: spec.toolsPath, kernel: spec.kernelPath, initrd: spec.initrdPath };
  await launchWithJailer(binaries, jail, spec.id, files);
  const put = (path: string, body: object): Promise<void> => callApi(jail, 'PUT', path, body);
  const drive = (id: string, path: string, options: object): Promise<void> =>
    put(`/drives/${id}`, { drive_id: id, path_on_host: path, is_root_device: false, ...options });

  // With tracking on from the start, the first diff has the kernel and the initramfs that Firecracker loads.
  await put('/machine-config', { vcpu_count: spec.vcpu, mem_size_mib: spec.memMib, track_dirty_pages: true });
  await jail.sealSocketDir();
  const bootArguments = [...KERNEL_ARGUMENTS, 'reboot=k'].join(' ');
  await put('/boot-source', { kernel_image_path: CHROOT.kernel, initrd_path: CHROOT.initrd, boot_args: bootArguments });
  // The default cache type would drop the guest's flushes.
  await drive(DISK_ID, CHROOT.disk, { is_read_only: false, cache_type: 'Writeback' });
  await drive('tools', CHROOT.tools, { is_read_only: true });
  await put('/network-interfaces/eth0', { iface_id: 'eth0', host_dev_name: TAP_NAME, guest_mac: GUEST_MAC });
  await put('/entropy', {});
  await put('/actions', { action_type: 'InstanceStart' });
  return monitor(jail, spec, 'boot');
}

async function restore(binaries: FirecrackerBinaries, jail: Jail, spec: RestoreSpec): Promise<Monitor> {
  const files = { disk: spec.diskPath, tools: spec.toolsPath, memory: spec.memoryPath, state: spec.statePath };
  await launchWithJailer(binaries, jail, spec.id, files);
  await callApi(jail, 'PUT', '/snapshot/load', {
    snapshot_path: CHROOT.state,
    mem_backend: { backend_type: 'File', backend_path: CHROOT.memory },
    track_dirty_pages: true,
    resume_vm: false,
  });
  await jail.sealSocketDir();
  return monitor(jail, spec, 'restore');
}

function monitor(jail: Jail, spec: VmSpec, origin: VmRecord['origin']): Monitor {
  return new FirecrackerMonitor(jail, { memoryBytes: spec.memMib * MIB, origin }, { adopted: false });
}
