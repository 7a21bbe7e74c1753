// Controls that several parts use.
import type { ComponentChildren } from "preact";
import { useId } from "preact/hooks";
import type { Page } from "../protocol.js";
import { count } from "./format.js";

interface SegmentsProps<Value extends string> {
  label: string;
  options: Record<Value, string>;
  value: Value;
  onChange(value: NoInfer<Value>): void;
}

/** One choice out of a few. They are radio buttons, so the arrow keys work. */
export function Segments<Value extends string>({ label, options, value, onChange }: SegmentsProps<Value>) {
  const name = useId();
  return (
    <div class="segments" role="radiogroup" aria-label={label}>
      {(Object.keys(options) as Value[]).map((option) => (
        <label key={option}>
          <input type="radio" name={name} checked={option === value} onChange={() => onChange(option)} />
          <span>{options[option]}</span>
        </label>
      ))}
    </div>
  );
}

interface SearchProps {
  label: string;
  value: string;
  onInput(text: string): void;
}

export function Search({ label, value, onInput }: SearchProps) {
  return (
    <input
      type="search"
      aria-label={label}
      placeholder={label}
      autocomplete="off"
      autocapitalize="off"
      spellcheck={false}
      value={value}
      onInput={(event) => onInput(event.currentTarget.value)}
    />
  );
}

interface FieldProps {
  label: string;
  hint?: string | undefined;
  /** It makes the control, with these attributes. */
  children(attributes: { id: string; "aria-describedby": string }): ComponentChildren;
}

export function Field({ label, hint, children }: FieldProps) {
  const id = useId();
  return (
    <div class="field">
      <label for={id}>{label}</label>
      {children({ id, "aria-describedby": `${id}-hint` })}
      <small id={`${id}-hint`}>{hint}</small>
    </div>
  );
}

interface ValueProps extends Omit<FieldProps, "children"> {
  value: string;
  onChange(value: string): void;
}

interface TextProps extends ValueProps {
  required?: boolean;
  autofocus?: boolean;
  maxLength?: number;
  inputMode?: "numeric";
  /** Offered, and not required. */
  suggestions?: string[];
}

export function TextField({ label, hint, onChange, suggestions, ...rest }: TextProps) {
  return (
    <Field label={label} hint={hint}>
      {(attributes) => (
        <>
          <input
            {...attributes}
            {...rest}
            type="text"
            list={suggestions && `${attributes.id}-list`}
            autocomplete="off"
            autocapitalize="off"
            onInput={(event) => onChange(event.currentTarget.value)}
          />
          {suggestions && (
            <datalist id={`${attributes.id}-list`}>
              {suggestions.map((each) => (
                <option key={each} value={each} />
              ))}
            </datalist>
          )}
        </>
      )}
    </Field>
  );
}

export function SelectField(props: ValueProps & { options: [value: string, text: string][] }) {
  const { label, hint, value, onChange, options } = props;
  return (
    <Field label={label} hint={hint}>
      {(attributes) => (
        <select {...attributes} value={value} onChange={(event) => onChange(event.currentTarget.value)}>
          {options.map(([option, text]) => (
            <option key={option} value={option}>
              {text}
            </option>
          ))}
        </select>
      )}
    </Field>
  );
}

export function Pager({
  page: { page, pageSize, matching },
  onPage,
}: {
  page: Page<unknown>;
  onPage(page: number): void;
}) {
  if (matching <= pageSize) return null;
  const end = Math.min((page + 1) * pageSize, matching);
  // A button that is `disabled` would drop the focus.
  const turn = (text: string, to: number, isPossible: boolean) => (
    <button type="button" aria-disabled={!isPossible} onClick={() => isPossible && onPage(to)}>
      {text}
    </button>
  );
  return (
    <div class="bar ruled">
      <span class="muted">
        {count(page * pageSize + 1)} to {count(end)} of {count(matching)}
      </span>
      <div class="tools">
        {turn("Newer", page - 1, page > 0)}
        {turn("Older", page + 1, end < matching)}
      </div>
    </div>
  );
}
