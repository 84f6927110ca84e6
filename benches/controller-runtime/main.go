// The controller-runtime contender. It speaks the line protocol described in src/contenders/mod.rs.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"
)

var progress atomic.Int64

// Each ConfigMap reads the Secret of its own name, from a typed cache.
func readSecrets(mgr manager.Manager) error {
	return builder.ControllerManagedBy(mgr).
		For(&corev1.ConfigMap{}).
		Watches(&corev1.Secret{}, &handler.EnqueueRequestForObject{}).
		Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
			for _, object := range []client.Object{&corev1.ConfigMap{}, &corev1.Secret{}} {
				if err := mgr.GetClient().Get(ctx, request.NamespacedName, object); err != nil {
					return reconcile.Result{}, client.IgnoreNotFound(err)
				}
			}
			progress.Add(2)
			return reconcile.Result{}, nil
		}))
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func reconcilePods(mgr manager.Manager) error {
	return builder.ControllerManagedBy(mgr).
		For(&corev1.Pod{}).
		Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
			defer progress.Add(1)
			return reconcile.Result{}, mgr.GetClient().Get(ctx, request.NamespacedName, &corev1.Pod{})
		}))
}

func newManager(task, group string) (manager.Manager, error) {
	if task == "webapp" {
		return webAppManager()
	}
	if task == "clusters" {
		return hubManager(group)
	}
	mgr, err := manager.New(config.GetConfigOrDie(), manager.Options{
		Metrics: server.Options{BindAddress: "0"},
		Cache:   cache.Options{DefaultTransform: cache.TransformStripManagedFields()},
		Client:  client.Options{Cache: &client.CacheOptions{Unstructured: true}},
	})
	switch {
	case err != nil:
		return nil, err
	case task == "secrets":
		return mgr, readSecrets(mgr)
	case task == "pods":
		return mgr, reconcilePods(mgr)
	default:
		return mgr, reconcileCertificates(mgr, task, group)
	}
}

func reconcileCertificates(mgr manager.Manager, task, group string) error {
	certificate := func() *unstructured.Unstructured {
		return &unstructured.Unstructured{Object: map[string]any{"apiVersion": group + "/v1", "kind": "Certificate"}}
	}
	// With the default of two minutes, the manager exits while the kind is absent.
	options := controller.Options{MaxConcurrentReconciles: 8, CacheSyncTimeout: time.Hour}
	described := builder.ControllerManagedBy(mgr).For(certificate()).WithOptions(options)
	if task == "activate" {
		// Workers start once the cache has synced, so this key's reconcile marks that moment.
		described = described.WatchesRawSource(source.Func(
			func(_ context.Context, queue workqueue.TypedRateLimitingInterface[reconcile.Request]) error {
				queue.Add(reconcile.Request{})
				return nil
			}))
	}
	return described.Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
		// The other runtimes hand the reconciler its object.
		err := mgr.GetClient().Get(ctx, request.NamespacedName, certificate())
		progress.Add(1)
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}))
}

func main() {
	ctrllog.SetLogger(logr.Discard())
	task, group := os.Args[3], os.Args[4]
	for commands := bufio.NewScanner(os.Stdin); commands.Scan(); {
		command, argument, _ := strings.Cut(commands.Text(), " ")
		var memory runtime.MemStats
		switch command {
		case "start":
			mgr, err := newManager(task, group)
			must(err)
			go func() { log.Fatal(mgr.Start(context.Background())) }()
		case "until":
			for count, _ := strconv.ParseInt(argument, 10, 64); progress.Load() < count; {
				time.Sleep(2 * time.Millisecond)
			}
		case "heap":
			// The first collection only moves pooled buffers aside.
			runtime.GC()
			runtime.GC()
			runtime.ReadMemStats(&memory)
		}
		var usage syscall.Rusage
		must(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		cpu := (usage.Utime.Nano() + usage.Stime.Nano()) / 1000
		fmt.Printf(`{"cpu_us":%d,"heap":%d,"tasks":%d,"progress":%d}`+"\n", cpu, memory.HeapAlloc, runtime.NumGoroutine(), progress.Load())
	}
}
