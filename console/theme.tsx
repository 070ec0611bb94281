import { useState } from 'preact/hooks';
import { Button } from './parts/controls.tsx';

const STORED_AS = 'torpor.v1.theme';
const NEXT: Record<string, string> = { auto: 'light', light: 'dark', dark: 'auto' };

const root = document.documentElement;
root.dataset.theme = localStorage.getItem(STORED_AS) ?? 'auto';

export function ThemeSwitch() {
  const [theme = 'auto', setTheme] = useState(root.dataset.theme);
  const turn = (): void => {
    root.dataset.theme = NEXT[theme] ?? 'auto';
    localStorage.setItem(STORED_AS, root.dataset.theme);
    setTheme(root.dataset.theme);
  };
  return <Button icon="theme" look="quiet" repeats onClick={turn}>{`Theme: ${theme}`}</Button>;
}
