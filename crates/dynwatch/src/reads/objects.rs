//! `get` and `list`, for a `Context` and for a `World`.

use super::Reads;
use crate::{
    Decodable, Entry, Error, Key, Kind, Presence, Watch,
    cluster::{Namespaces, Question},
    object::Record,
    values::error::Result,
};

impl Reads<'_> {
    /// `None` if the kind is not installed.
    async fn read(&self, kind: &Kind, question: &Question, is_get: bool) -> Result<Option<Vec<Record>>> {
        self.count(kind, question)?;
        let tap = self.reader.tap_for(kind, question, self.home(), self.asker())?;
        let Some((claim, view)) = self.claim(&tap, question, &question.namespace).await? else {
            return Ok(None);
        };
        let reason = match question.namespace.as_str() {
            "" if is_get && view.stores.namespaced => "the kind is namespaced, and no namespace was given",
            // It has just left a set of namespaces.
            namespace if view.lane(namespace)?.is_none() => "its namespace is not watched",
            _ => return tap.answer(claim, question, &view, self.asker()).await.map(Some),
        };
        let key = Key::new(&question.namespace, question.only_name().unwrap_or("*"));
        Err(Error::NotWatched { kind: kind.name().into(), key, reason: reason.into() })
    }

    pub async fn get<K: Decodable>(
        &self,
        watch: Watch<K>,
        namespace: &str,
        name: &str,
    ) -> Result<Presence<K>> {
        let mut watch = watch.into_description();
        watch.check_is_whole_kind()?;
        let question = Question::named(namespace, name, watch.identity.selection.metadata_only)?;
        Ok(match self.read(&watch.identity.kind, &question, true).await?.as_deref() {
            Some([record, ..]) => Presence::Found(record.decode(watch.keep_decoded)?),
            Some([]) => Presence::NotFound,
            None => Presence::NotInstalled,
        })
    }

    pub async fn list<K>(&self, watch: Watch<K>) -> Result<Option<Vec<Entry<K>>>> {
        let mut watch = watch.confined(self.reader.registry()).into_description();
        watch.check()?;
        let kind = &watch.identity.kind;
        let mut records = Vec::new();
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
            let question =
                Question { namespace, selection: watch.identity.selection.clone(), ..Question::default() };
            let Some(found) = self.read(kind, &question, false).await? else { return Ok(None) };
            records.extend(found);
        }
        records.sort_by(|a, b| (a.namespace(), a.name()).cmp(&(b.namespace(), b.name())));
        // A cluster-scoped kind gives the same for each namespace.
        records.dedup_by(|a, b| (a.namespace(), a.name()) == (b.namespace(), b.name()));
        Ok(Some(records.into_iter().map(|record| Entry::new(record, watch.keep_decoded)).collect()))
    }
}
