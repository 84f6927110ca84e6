//! The author's flags: each command takes them, and a generated Deployment passes them on.

use anyhow::{Context, Result, ensure};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, parser::ValueSource};

/// The commands that neither run the operator nor write down how to.
const WITHOUT_REQUIRED_FLAGS: [&str; 3] = ["plan", "crd", "rbac"];

fn declared<Flags: Args>() -> Vec<Arg> {
    Flags::augment_args(Command::new("")).get_arguments().cloned().collect()
}

pub(crate) fn add_to<Flags: Args>(program: Command) -> Result<Command> {
    let own = declared::<Flags>();
    for flag in &own {
        let id = flag.get_id();
        let long =
            flag.get_long().with_context(|| format!("the operator's flag `{id}` needs a long name"))?;
        let mut built_in = program.get_subcommands().flat_map(Command::get_arguments);
        let is_taken = built_in.any(|other| other.get_id() == id || other.get_long() == Some(long));
        ensure!(!is_taken, "the operator's flag --{long} has the name of a built-in one; rename its field");
    }
    Ok(program.mut_subcommands(|command| {
        // Otherwise the comment on the author's type would take its place.
        let about = command.get_about().cloned().unwrap_or_default();
        let is_lenient = WITHOUT_REQUIRED_FLAGS.contains(&command.get_name());
        let command = Flags::augment_args(command).about(about).long_about(None).args_override_self(true);
        command.mut_args(|flag| match is_lenient && own.iter().any(|own| own.get_id() == flag.get_id()) {
            true => flag.required(false),
            false => flag,
        })
    }))
}

/// Those that were typed. One from the environment may be a secret, and is left out.
pub(crate) fn typed<Flags: Args>(matches: &ArgMatches) -> Result<Vec<String>> {
    let mut words = Vec::new();
    for flag in declared::<Flags>() {
        let id = flag.get_id().as_str();
        if matches.value_source(id) != Some(ValueSource::CommandLine) {
            continue;
        }
        let name = format!("--{}", flag.get_long().unwrap_or_default());
        match flag.get_action() {
            ArgAction::Count => words.extend(vec![name; matches.get_count(id).into()]),
            ArgAction::Set | ArgAction::Append => {
                for values in matches.get_raw_occurrences(id).into_iter().flatten() {
                    let values: Option<Vec<&str>> = values.map(|value| value.to_str()).collect();
                    let values = values.with_context(|| format!("the value of {name} is not UTF-8"))?;
                    words.extend(occurrence(&name, &values, flag.get_value_delimiter()));
                }
            }
            _ => words.push(name),
        }
    }
    Ok(words)
}

fn occurrence(name: &str, values: &[&str], delimiter: Option<char>) -> Vec<String> {
    match (values, delimiter) {
        // With `=`, a value may begin with a dash.
        ([value], _) => vec![format!("{name}={value}")],
        ([_, ..], Some(delimiter)) => vec![format!("{name}={}", values.join(&delimiter.to_string()))],
        _ => [name].iter().chain(values).map(ToString::to_string).collect(),
    }
}

#[cfg(test)]
mod tests {
    use clap::{FromArgMatches, Subcommand};

    use super::*;

    /// Not a command's description.
    #[derive(Args, Debug, PartialEq)]
    struct Flags {
        #[arg(long, required = true)]
        url: Option<String>,
        #[arg(long, short, action = ArgAction::Count)]
        verbose: u8,
        #[arg(long)]
        fast: bool,
        #[arg(long, value_delimiter = ',')]
        zones: Vec<String>,
        #[arg(long, num_args = 2)]
        range: Vec<u8>,
        #[arg(long, env = "PATH", default_value = "none")]
        secret: String,
    }

    fn program<Flags: Args>() -> Result<Command> {
        add_to::<Flags>(crate::flags::Command::augment_subcommands(Command::new("test")))
    }

    fn parse(words: &[&str]) -> Result<ArgMatches> {
        let mut matches = program::<Flags>()?.try_get_matches_from(["test"].iter().chain(words))?;
        Ok(matches.remove_subcommand().unwrap().1)
    }

    #[test]
    fn what_was_typed_for_a_chart_means_the_same_to_run() -> Result<()> {
        let given = "chart a --image b --url=-x -vv --fast --zones a,b --zones c --range 1 2";
        let given = parse(&Vec::from_iter(given.split(' ')))?;
        let words = typed::<Flags>(&given)?;
        assert!(!words.concat().contains("secret"), "{words:?}");
        let passed_on = parse(&Vec::from_iter(["run"].into_iter().chain(words.iter().map(String::as_str))))?;
        assert_eq!(Flags::from_arg_matches(&passed_on)?, Flags::from_arg_matches(&given)?);
        Ok(())
    }

    #[test]
    fn only_commands_that_lead_to_a_run_require_a_flag() -> Result<()> {
        let accepted = ["run", "manifests", "plan", "crd", "rbac"].map(|command| parse(&[command]).is_ok());
        assert_eq!(accepted, [false, false, true, true, true]);
        assert!(!program::<Flags>()?.render_long_help().to_string().contains("Not a command's"));
        Ok(())
    }

    #[test]
    fn a_flag_that_cannot_be_passed_on_or_told_apart_is_refused() {
        #[derive(Args)]
        struct Clash {
            #[arg(long)]
            image: String,
        }
        #[derive(Args)]
        struct Positional {
            file: String,
        }
        assert!(program::<Clash>().unwrap_err().to_string().contains("--image has the name of a built-in"));
        assert!(program::<Positional>().unwrap_err().to_string().contains("`file` needs a long name"));
    }
}
