//! Reads that also subscribe, for a `Context` and for a `World`.

use crate::{
    Decodable, Entry, Error, Key, Kind, Presence, Watch, claims::Question, informer::Namespaces,
    object::Record, values::error::Result, writes::Scope,
};

/// `None` if the kind is not installed.
async fn read(scope: &Scope, kind: &Kind, question: &Question, is_get: bool) -> Result<Option<Vec<Record>>> {
    scope.count_question(kind, question)?;
    let tap = scope.writer.reader.tap_for(kind, question, scope.home())?;
    let Some((claim, view)) = scope.claim(&tap, question, &question.namespace).await? else {
        return Ok(None);
    };
    let reason = match question.namespace.as_str() {
        "" if is_get && view.stores.namespaced => "the kind is namespaced, and no namespace was given",
        // It has just left a set of namespaces.
        namespace if view.lane(namespace)?.is_none() => "its namespace is not watched",
        _ => return tap.answer(claim, question, &view).await.map(Some),
    };
    let key = Key::new(&question.namespace, question.only_name().unwrap_or("*"));
    Err(Error::NotWatched { kind: kind.name().into(), key, reason: reason.into() })
}

pub(crate) async fn get<K: Decodable>(
    scope: &Scope,
    watch: Watch<K>,
    namespace: &str,
    name: &str,
) -> Result<Presence<K>> {
    let mut watch = watch.into_description();
    watch.check_is_whole_kind()?;
    let question = Question::named(namespace, name, watch.identity.selection.metadata_only)?;
    Ok(match read(scope, &watch.identity.kind, &question, true).await?.as_deref() {
        Some([record, ..]) => Presence::Found(record.decode(watch.keep_decoded)?),
        Some([]) => Presence::NotFound,
        None => Presence::NotInstalled,
    })
}

pub(crate) async fn list<K>(scope: &Scope, watch: Watch<K>) -> Result<Option<Vec<Entry<K>>>> {
    let mut watch = watch.into_description();
    watch.check()?;
    let (kind, mut records) = (&watch.identity.kind, Vec::new());
    let namespaces = match &watch.identity.namespaces {
        Namespaces::All => [String::new()].into(),
        Namespaces::Fixed(names) => names.clone(),
        Namespaces::Set(_) => {
            return Err(Error::invalid(
                "watch",
                &kind.to_string(),
                "a pass cannot list by a set of namespaces",
            ));
        }
    };
    for namespace in namespaces {
        let question = Question { namespace, selection: watch.identity.selection.clone(), owner: None };
        let Some(found) = read(scope, kind, &question, false).await? else { return Ok(None) };
        records.extend(found);
    }
    records.sort_by(|a, b| (a.namespace(), a.name()).cmp(&(b.namespace(), b.name())));
    // A cluster-scoped kind gives the same for each namespace.
    records.dedup_by(|a, b| (a.namespace(), a.name()) == (b.namespace(), b.name()));
    Ok(Some(records.into_iter().map(|record| Entry::new(record, watch.keep_decoded)).collect()))
}
