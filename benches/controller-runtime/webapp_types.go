// The WebApp and Route types, as controller-gen would make them.
package main

import (
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

type WebApp struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Image    string `json:"image"`
		Replicas int32  `json:"replicas"`
		Host     string `json:"host"`
	} `json:"spec"`
	Status struct {
		Conditions []metav1.Condition `json:"conditions,omitempty"`
	} `json:"status"`
}

func (app *WebApp) DeepCopyObject() runtime.Object {
	copied := *app
	app.ObjectMeta.DeepCopyInto(&copied.ObjectMeta)
	copied.Status.Conditions = slices.Clone(app.Status.Conditions)
	return &copied
}

type RouteSpec struct {
	Host string `json:"host"`
	To   struct {
		Kind string `json:"kind"`
		Name string `json:"name"`
	} `json:"to"`
	Port struct {
		TargetPort string `json:"targetPort"`
	} `json:"port"`
}

type Route struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              RouteSpec `json:"spec"`
	Status            struct {
		Ingress []struct {
			Conditions []metav1.Condition `json:"conditions"`
		} `json:"ingress,omitempty"`
	} `json:"status"`
}

func (route *Route) DeepCopyObject() runtime.Object {
	copied := *route
	route.ObjectMeta.DeepCopyInto(&copied.ObjectMeta)
	copied.Status.Ingress = slices.Clone(route.Status.Ingress)
	for i, router := range route.Status.Ingress {
		copied.Status.Ingress[i].Conditions = slices.Clone(router.Conditions)
	}
	return &copied
}

type List[T any, P interface {
	*T
	runtime.Object
}] struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`
	Items           []T `json:"items"`
}

func (list *List[T, P]) DeepCopyObject() runtime.Object {
	copied := *list
	copied.Items = make([]T, len(list.Items))
	for i := range list.Items {
		copied.Items[i] = *P(&list.Items[i]).DeepCopyObject().(P)
	}
	return &copied
}

type WebAppList = List[WebApp, *WebApp]

func register(scheme *runtime.Scheme, group, kind string, object, list runtime.Object) {
	version := schema.GroupVersion{Group: group, Version: "v1"}
	scheme.AddKnownTypeWithName(version.WithKind(kind), object)
	scheme.AddKnownTypeWithName(version.WithKind(kind+"List"), list)
	metav1.AddToGroupVersion(scheme, version)
}
