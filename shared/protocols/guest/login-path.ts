// Debian's /etc/profile overwrites PATH, so a login shell would lose the one that its template, sandbox or call set.
// The host passes that PATH in a second variable, and a script that /etc/profile reads next puts it back.

export const LOGIN_PATH_VARIABLE = 'TORPOR_PATH';
/** It is read first, so that other scripts there can add to `PATH`. */
export const LOGIN_PATH_FILE = '/etc/profile.d/00-torpor-path.sh';
export const LOGIN_PATH_SCRIPT = `# Written by Torpor. Restores the PATH that the command was started with.
if [ -n "\${${LOGIN_PATH_VARIABLE}-}" ]; then export PATH="$${LOGIN_PATH_VARIABLE}"; fi
`;
