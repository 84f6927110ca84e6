//! Takes made-up objects through a conversion webhook, and back.

use fastrand::Rng;
use kube::api::{Patch, PatchParams, PostParams};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    Cluster, Error, Result,
    manifest::{text, to_value},
    objects::Located,
    samples::{sample, thin_out},
};

/// What a user writes, and so what a conversion must neither lose nor add to.
fn content(object: &Value) -> Value {
    let mut fields = object.as_object().cloned().unwrap_or_default();
    fields.retain(|name, _| !["apiVersion", "kind", "metadata", "status"].contains(&name.as_str()));
    fields.into()
}

/// A default in a schema can have some.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(_, field)| !field.is_null())
            .map(|(name, field)| (name, without_nulls(field)))
            .collect(),
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

fn with_content(identity: &Value, content: &Value) -> Value {
    let fields = [identity, content].into_iter().filter_map(Value::as_object).flatten();
    Value::Object(fields.map(|(name, field)| (name.clone(), field.clone())).collect())
}

/// `None` if the object does not fit the CRD's patterns or rules, or a webhook refuses it.
fn if_valid<T>(answer: Result<T>) -> Result<Option<T>> {
    match answer {
        Err(Error::Api(kube::Error::Api(status)))
            if status.code == 422 || status.message.contains("denied the request") =>
        {
            Ok(None)
        }
        answer => answer.map(Some),
    }
}

fn expect(found: &Value, wanted: &Value, after: &str, given: &Value) -> Result<()> {
    let [found, wanted] = [found, wanted].map(content).map(without_nulls);
    if found == wanted {
        return Ok(());
    }
    Err(Error::RoundTrip(format!(
        "after {after}, the object is {found} and not {wanted}. It was made as {given}"
    )))
}

impl Cluster {
    /// Checks that the conversion of an installed CRD loses nothing and adds nothing. Its webhook must be answering.
    ///
    /// For each pair of served versions, it makes up `cases` objects from the schema of the first, in the namespace `default`.
    /// Each is written back unchanged in the second, applied again with fewer fields, and then applied in the second. The same
    /// `seed` gives the same objects. It returns how many it has checked, since it leaves out those that the server finds invalid.
    ///
    /// ```no_run
    /// # async fn test(cluster: dynwatch_testkit::Cluster, crd: serde_json::Value) -> dynwatch_testkit::Result<()> {
    /// assert!(cluster.round_trip(&crd, 1, 20).await? >= 20);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::RoundTrip`] for the first object that changes or fails to convert; [`Error::Setup`] if none was valid, or
    /// the CRD is not installed with two served versions.
    pub async fn round_trip(&self, crd: &impl Serialize, seed: u64, cases: usize) -> Result<usize> {
        let spec = self.get(crd).await?.unwrap_or_default()["spec"].take();
        let served = Vec::from_iter(
            spec["versions"].as_array().into_iter().flatten().filter(|version| version["served"] == true),
        );
        if served.len() < 2 {
            return Err(Error::Setup("a round trip needs an installed CRD that serves two versions".into()));
        }
        let pairs = served.iter().flat_map(|first| {
            served.iter().filter(move |second| *second != first).map(move |second| [first, second])
        });
        let (mut rng, mut checked) = (Rng::with_seed(seed), 0);
        for (number, versions) in pairs.flat_map(|pair| std::iter::repeat_n(pair, cases)).enumerate() {
            let [first, second] = versions.map(|version| {
                let api_version = format!("{}/{}", text(&spec["group"]), text(&version["name"]));
                json!({"apiVersion": api_version, "kind": spec["names"]["kind"], "metadata": {"name": format!("round-trip-{seed}-{number}")}})
            });
            let schema = &versions[0]["schema"]["openAPIV3Schema"];
            let mut fields = content(&sample(schema, &mut rng));
            let whole = with_content(&first, &fields);
            thin_out(&mut fields, schema, &mut rng);
            let outcome = if_valid(self.take_round(&whole, &with_content(&first, &fields), &second).await);
            self.delete(&first).await?;
            checked += usize::from(
                outcome
                    .map_err(|error| match error {
                        Error::Api(error) => {
                            Error::RoundTrip(format!("{error}. The object was made as {whole}"))
                        }
                        error => error,
                    })?
                    .is_some(),
            );
        }
        if checked == 0 {
            Err(Error::Setup("the server has found no made-up object valid".into()))
        } else {
            Ok(checked)
        }
    }

    /// `other` names the same object in another version.
    async fn take_round(&self, whole: &Value, part: &Value, other: &Value) -> Result<()> {
        let part_alone = self.dry_run(part).await?;
        let stored = self.apply(whole).await?;
        let Located { api, name, .. } = self.locate(other).await?;
        // An apply has the object converted only if it has a manager in another version.
        let label = json!({"metadata": {"labels": {"round-trip": "true"}}});
        let converted = api.patch(&name, &PatchParams::default(), &Patch::Merge(label)).await?;
        api.replace(&name, &PostParams::default(), &converted).await?;
        expect(
            &self.get(whole).await?.unwrap_or_default(),
            &stored,
            "it was written back in another version",
            whole,
        )?;
        expect(&self.apply(part).await?, part_alone.object(), "an apply of fewer fields", whole)?;

        let converted = to_value(&api.get(&name).await?)?;
        let applied = self.apply(&with_content(other, &content(&converted))).await?;
        expect(&applied, &converted, "an apply in another version", whole)
    }
}
