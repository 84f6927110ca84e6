package main

import (
	"context"
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	"sigs.k8s.io/controller-runtime/pkg/cluster"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"
)

const (
	doomedEvery = 4
	// More than there are clusters, so that silent ones cannot take every worker.
	hubWorkers = 256
)

func cacheOf(namespace string) cache.Options {
	return cache.Options{
		DefaultNamespaces: map[string]cache.Config{namespace: {}},
		DefaultTransform:  cache.TransformStripManagedFields(),
	}
}

func childKinds() []client.Object {
	return []client.Object{&corev1.ConfigMap{}, &corev1.Secret{}, &corev1.ServiceAccount{}}
}

func newCluster(kubeconfig, namespace string) (cluster.Cluster, error) {
	settings, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return nil, err
	}
	settings.QPS = -1
	// Without a dialer of its own, clusters behind one address would share a connection.
	settings.Dial = (&net.Dialer{}).DialContext
	return cluster.New(settings, func(options *cluster.Options) { options.Cache = cacheOf(namespace) })
}

func applyChildren(ctx context.Context, there client.Client, namespace, value string) error {
	labels := map[string]string{"value": value}
	bodies := []runtime.ApplyConfiguration{
		corev1apply.ConfigMap("child", namespace).WithLabels(labels),
		corev1apply.Secret("child", namespace).WithLabels(labels),
		corev1apply.ServiceAccount("child", namespace).WithLabels(labels),
	}
	for position, child := range childKinds() {
		err := there.Get(ctx, types.NamespacedName{Namespace: namespace, Name: "child"}, child)
		if client.IgnoreNotFound(err) == nil && child.GetLabels()["value"] != value {
			err = there.Apply(ctx, bodies[position], client.FieldOwner("bench"), client.ForceOwnership)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// The operator of src/contenders/clusters.rs, which describes the subject.
func hubManager(subject string) (manager.Manager, error) {
	parts := strings.Split(subject, ",")
	run, healthy, doomed := parts[0], parts[2], parts[3]
	count, err := strconv.Atoi(parts[1])
	must(err)
	mgr, err := manager.New(config.GetConfigOrDie(), manager.Options{Metrics: server.Options{BindAddress: "0"}, Cache: cacheOf(run)})
	must(err)
	described := builder.ControllerManagedBy(mgr).For(&corev1.ConfigMap{}).
		WithOptions(controller.Options{MaxConcurrentReconciles: hubWorkers})
	toOwner := handler.EnqueueRequestsFromMapFunc(func(_ context.Context, child client.Object) []reconcile.Request {
		return []reconcile.Request{{NamespacedName: types.NamespacedName{Namespace: run, Name: child.GetNamespace()}}}
	})
	clients := map[string]client.Client{}
	for number := range count {
		name, kubeconfig := fmt.Sprintf("%s-%d", run, number), healthy
		if number%doomedEvery == 1 {
			kubeconfig = doomed
		}
		there, err := newCluster(kubeconfig, name)
		must(err)
		must(mgr.Add(there))
		clients[name] = there.GetClient()
		for _, kind := range childKinds() {
			described = described.WatchesRawSource(source.Kind(there.GetCache(), kind, toOwner))
		}
	}
	var done sync.Map
	return mgr, described.Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
		owner := &corev1.ConfigMap{}
		if err := mgr.GetClient().Get(ctx, request.NamespacedName, owner); err != nil {
			return reconcile.Result{}, client.IgnoreNotFound(err)
		}
		value := owner.Data["value"]
		if err := applyChildren(ctx, clients[owner.Name], owner.Name, value); err != nil {
			return reconcile.Result{}, err
		}
		if _, isKnown := done.LoadOrStore([2]string{owner.Name, value}, nil); !isKnown {
			progress.Add(1)
		}
		return reconcile.Result{}, nil
	}))
}
