// The version of `serve.env` and `host.env`. It is a setting like the others, because systemd and the shell hand these
// files over as an environment.
export const SETTINGS_VERSION = 1;
export const SETTINGS_VERSION_FIELD = { TORPOR_SETTINGS_VERSION: `${SETTINGS_VERSION}` };

/** Refuses settings that this Torpor might misread. Those without a version are at version 1. */
export function checkSettingsVersion(settings: Record<string, string | undefined>, source: string): void {
  const version = settings.TORPOR_SETTINGS_VERSION || '1';
  if (!/^[1-9]\d{0,8}$/.test(version)) {
    throw new Error(`TORPOR_SETTINGS_VERSION in ${source} must be a whole number, such as ${SETTINGS_VERSION}.`);
  }
  if (Number(version) > SETTINGS_VERSION) {
    throw new Error(
      `The settings in ${source} are from a newer Torpor: TORPOR_SETTINGS_VERSION is ${version}, and this one reads up to ${SETTINGS_VERSION}. Upgrade Torpor on this machine.`,
    );
  }
}
